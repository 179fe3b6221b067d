import csv
import json
import signal
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio

from ablations.execution.job import Job, JobOutcome, get_worker_planner, run_job
from experiments.config import load_preset
from experiments.runs.directory import RunDirectory
from experiments.runs.planner import Planner
from experiments.runs.run import Run
from ioi_lightning.config.settings import DataSettings
from ioi_lightning.data.samplers import TrainingBatches
from ioi_lightning.data.sources import open_sources

FAST_SETTINGS = {
    "metrics.test": ["psnr", "action_gain"],
    "metrics.validation": ["psnr"],
    "trainer.precision": "32-true",
    "trainer.accelerator": "cpu",
}
"""Omits the metrics that need a network, and fixes the precision and the device."""


@cache
def _get_planner():
    return Planner()


def make_smoke_plan(scheme="mkai", changes=None):
    return _get_planner()(load_preset("smoke").apply_overrides(FAST_SETTINGS | {"scheme": scheme} | (changes or {})))


def make_set_flags(changes=None):
    return ["--set", *(f"{key}={json.dumps(value)}" for key, value in (FAST_SETTINGS | (changes or {})).items())]


def read_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def start_cli_process(*arguments, cwd=None):
    """Start the installed ``ioi`` command in a subprocess."""
    command = [Path(sys.executable).with_name("ioi"), *map(str, arguments)]
    # A background test run ignores SIGINT, and a child process would inherit that.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    return subprocess.Popen(
        command, cwd=cwd, preexec_fn=restore_sigint, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_until(condition, process, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def read_results(directory):
    """Return the rows of results.csv without the training time."""
    return [row | {"train_seconds": None} for row in read_rows(directory / "results.csv")]


def train_run(directory, scheme="mkai", changes=None, callbacks=()):
    plan = make_smoke_plan(scheme, changes)
    RunDirectory(directory).initialize(plan, scheme)
    run = Run(plan, directory, callbacks)
    run.fit()
    return run


def flatten_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters() if weight.requires_grad])


class RaiseAtStep(lightning.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise OSError("No space left on device")


def open_source(path, mapping=None, **settings):
    return open_sources(DataSettings(path=str(path), mapping=mapping and str(mapping), **settings)).sources[0]


def make_job(plan, directory, **fields):
    return Job(
        kind="run", name="run", directory=directory, weights_directory=directory, config=plan.config, plan_id=plan.id
    ).replace(**fields)


def train_briefly(path, mapping, tmp_path, scheme="mkai", changes=None):
    """Train and score on a recording, and check a stored PSNR against scikit-image."""
    data = {"data.path": str(path), "data.mapping": mapping and str(mapping), "data.clip_stride": 4}
    plan = make_smoke_plan(scheme, data | (changes or {}) | {"backbone.small.steps": 2, "trainer.max_steps": 2})
    assert run_job(make_job(plan, tmp_path / "run")) == JobOutcome(status="done")
    videos = np.load(tmp_path / "run/videos.npz")
    expected = peak_signal_noise_ratio(videos["truth"][0, -1], videos["prediction"][0, -1])
    frame_psnrs = json.loads((tmp_path / "run/clips.json").read_text())["metrics"]["psnr"]
    assert any(clip[-1] == pytest.approx(expected, abs=1e-3) for clip in frame_psnrs)


def get_training_batch(data, turn=0):
    return TrainingBatches(data).get_batch(turn)


class InProcessPool:
    """Runs jobs in this process, because a worker's imports take longer than the jobs of these tests."""

    size = 1

    def __init__(self, *_):
        pass

    def start(self, job, slot):
        get_worker_planner.cache_clear()
        outcome = run_job(Job.model_validate_json(job.model_dump_json()))
        return lambda: outcome

    def close(self):
        pass
