"""The scripted expert's success rate, tracking error and path noise."""

import numpy as np
import pytest

from ioi_lightning.config.settings import SimSettings
from ioi_lightning.sim.expert import commands_to_path, run_expert
from ioi_lightning.sim.tasks import EPISODE_STEPS, TASKS

pytestmark = pytest.mark.slow

FRAME_COUNT = EPISODE_STEPS + 1


@pytest.mark.parametrize("task", TASKS)
def test_expert_succeeds_and_fails_more_often_when_perturbed(panda, task):
    nominal = [run_expert(panda, task, FRAME_COUNT, False, np.random.default_rng(seed)) for seed in range(10)]
    perturbed = [run_expert(panda, task, FRAME_COUNT, True, np.random.default_rng(seed)) for seed in range(10)]
    assert sum(episode.success for episode in nominal) >= 9
    assert sum(episode.success for episode in perturbed) <= 7

    link_index = panda.link_names.index("panda_hand")
    commanded_positions = panda.forward_kinematics(nominal[0].commands)[:, link_index, :3, 3]
    simulated_positions = nominal[0].world_from_part[:, link_index, :3, 3]
    assert np.abs(commanded_positions - simulated_positions).max() < 0.006, "command k is not reached at frame k"


def test_path_noise_scales_with_wobble_cm_and_stays_above_the_table(panda):
    def sample_paths(wobble_cm):
        settings = SimSettings(fumble_cm=(0, 0), wobble_cm=wobble_cm)
        generators = map(np.random.default_rng, range(12))
        episodes = [run_expert(panda, "lift_cube", FRAME_COUNT, True, rng, settings, False) for rng in generators]
        return np.array([commands_to_path(panda, episode.commands) for episode in episodes])

    noisy_paths = sample_paths(wobble_cm=5)
    nominal_paths = sample_paths(wobble_cm=0)
    # The nominal path is constant from frame 26, so the timing noise does not contribute.
    noise_std = (noisy_paths - nominal_paths)[:, 26:, :2].std((1, 2))
    assert noise_std.min() < 0.005
    assert 0.015 < noise_std.max() < 0.08
    assert noisy_paths[..., 2].min() > 0.014
