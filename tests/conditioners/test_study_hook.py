"""``Conditioner.study``, which fits buffers to whole episodes before the first training step."""

import pytest
import torch

from experiments.runs.run import Run
from ioi_lightning.env.loading import open_model
from tests.helpers import make_smoke_plan

pytestmark = pytest.mark.slow

SCHEME_SOURCE = """
import torch
from conditioners.additive import Additive

class EpisodeCounter(Additive):
    def __init__(self, spec):
        super().__init__(spec)
        self.register_buffer("totals", torch.zeros(2, dtype=torch.float64))

    def study(self, episodes):
        for episode in episodes:
            assert episode.vectors.shape == (len(episode.frames), self.spec.vectors)
            self.totals += torch.tensor([1, int(episode.frames.sum())])
"""


def test_study_receives_each_training_episode_once_and_its_buffers_are_exported(tmp_path):
    scheme_path = tmp_path / "episode_counter.py"
    scheme_path.write_text(SCHEME_SOURCE)
    plan = make_smoke_plan(str(scheme_path))
    run = Run(plan, tmp_path / "run")
    run.fit()
    run.model.on_train_start()  # Simulates resuming.
    clip_index = plan.clip_index
    episodes = [clip_index.source.read_episode(segment.episode) for segment in clip_index.segments["train"]]
    expected = torch.tensor([len(episodes), sum(int(episode.frames.sum()) for episode in episodes)]).double()
    assert run.model.conditioner.totals.equal(expected)
    assert open_model(tmp_path / "run", scheme_path).conditioner.totals.equal(expected)
