import numpy as np
import pytest
import torch

from ioi_lightning.config.settings import ModelSettings
from ioi_lightning.optim.schedule import count_stable_steps, create_scheduler


def list_learning_rates(total_steps, **settings):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = create_scheduler(optimizer, ModelSettings(schedule="wsd", **settings), total_steps)
    learning_rates = []
    for _ in range(total_steps):
        learning_rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return learning_rates


def test_wsd_warms_up_holds_and_decays():
    expected = [0.5, 1, 1, 1, 1, 0.5, 0.2929, 0.1340]
    assert list_learning_rates(8, warmup_steps=2, decay_fraction=0.5) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_longer_run_has_the_same_learning_rates_until_the_shorter_one_decays(seed):
    rng = np.random.default_rng(seed)
    short_steps, long_steps = sorted(rng.integers(1, 60, 2).tolist())
    settings = {"warmup_steps": int(rng.integers(30)), "decay_fraction": rng.uniform(0.01, 1)}
    shared_count = count_stable_steps(short_steps, settings["decay_fraction"]) + 1
    short_rates = list_learning_rates(short_steps, **settings)
    assert short_rates[:shared_count] == list_learning_rates(long_steps, **settings)[:shared_count]
    assert min(short_rates) > 0
