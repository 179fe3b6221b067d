"""Distributed training on two processes, and jobs that run through submitit."""

import os

import pytest
import submitit
import torch
from safetensors.torch import load_file

from ablations.execution.job import run_job
from ablations.execution.slurm import _SlurmTask
from ablations.execution.slurm_options import OPTION_NAMES
from experiments.runs.directory import RunDirectory
from experiments.runs.run import Run
from ioi_lightning import WorldModel
from ioi_lightning.data.samplers import TrainingBatches
from tests.helpers import make_job, make_set_flags, make_smoke_plan, read_rows

# Seven clips in batches of three: neither the clips nor the batches divide evenly between two ranks.
UNEVEN_BATCH_SETTINGS = {
    "data.test_clips": 7,
    "metrics.batch_size": 3,
    "model.optimizer": "adamw",
    "model.ema_decay": 0.5,
    "model.lora_rank": 2,
    "model.gradient_checkpointing": True,
    "model.lr": 0.002,
    "trainer.accelerator": "cpu",
}
SELF_TERMINATING_SCHEME = """
import os
import signal
from pathlib import Path

from conditioners import mkai

class SelfTerminating(mkai.MKAI):
    step_count = 0

    def encode(self, controls):
        if controls.triview.is_meta:  # FLOP counting
            return super().encode(controls)
        self.step_count += self.training
        log_file = Path(__file__).with_name("steps.txt")
        if os.environ.get("LOCAL_RANK", "0") == "0" and self.training:
            log_file.write_text(str(self.step_count))
        if self.step_count == 10:  # Less than max_steps, so only a resumed run can finish.
            os.killpg(0, signal.SIGKILL)
        return super().encode(controls)
"""


@pytest.mark.slow
def test_ranks_draw_different_clips_and_noise(tmp_path):
    run = Run(make_smoke_plan(), tmp_path)
    batches = TrainingBatches(run.data)
    rank_0_ids, rank_1_ids = [], []
    for index in range(3):
        rank_0_ids.extend(batches.get_batch(index, 0, 2).ids)
        rank_1_ids.extend(batches.get_batch(index, 1, 2).ids)
    assert sorted(rank_0_ids + rank_1_ids) == list(range(12))
    batch = batches.get_batch(0, 0, 2)
    assert not run.model.compute_loss(batch).equal(run.model.compute_loss(batch._replace(ids=rank_1_ids[:2])))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_killed_distributed_run_resumes_and_matches_a_single_process(strategy, invoke_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    plan = make_smoke_plan(changes=UNEVEN_BATCH_SETTINGS)
    single_directory = tmp_path / "single"
    assert run_job(make_job(plan, single_directory)).status == "done"
    (tmp_path / "mkai.py").write_text(SELF_TERMINATING_SCHEME)
    flags = make_set_flags(UNEVEN_BATCH_SETTINGS | {"trainer.devices": 2, "trainer.strategy": strategy})
    (tmp_path / "study.yaml").write_text("preset: smoke\narms: [mkai.py]")
    status, output = invoke_cli("ablate", tmp_path / "study.yaml", "--out", tmp_path / "distributed", *flags)
    assert status == 1
    assert "status -9" in output
    assert not list(tmp_path.glob("distributed/runs/mkai*/result.json"))
    status, output = invoke_cli("ablate", tmp_path / "study.yaml", "--out", tmp_path / "distributed", *flags)
    assert status == 0, output
    assert (tmp_path / "steps.txt").read_text() == "4", "the run did not resume from the checkpoint at step 8"
    (distributed_directory,) = tmp_path.glob("distributed/runs/mkai*")
    result = RunDirectory(distributed_directory).result
    assert result.clips == 7
    assert result.metrics == pytest.approx(RunDirectory(single_directory).result.metrics, abs=2e-3)
    expected = load_file(single_directory / "model/trained.safetensors")
    actual = load_file(distributed_directory / "model/trained.safetensors")
    differences = torch.cat([(actual[name] - value).flatten() for name, value in expected.items()])
    assert differences.abs().mean() < 1e-5
    model = WorldModel.load_from_checkpoint(distributed_directory / "last.ckpt", conditioner="mkai")
    assert model.state_dict().keys() >= actual.keys()


@pytest.mark.slow
def test_submitit_runs_the_same_job_and_can_requeue_it(tmp_path):
    plan = make_smoke_plan("adaln")
    job = make_job(plan, tmp_path / "run")
    submission = _SlurmTask().checkpoint(job)
    executor = submitit.LocalExecutor(tmp_path / "logs")
    executor.update_parameters(timeout_min=5)
    assert executor.submit(submission.function, *submission.args).result().status == "done"
    assert run_job(make_job(plan, tmp_path / "local")).status == "done"
    assert RunDirectory(job.directory).result.metrics == RunDirectory(tmp_path / "local").result.metrics


@pytest.mark.skipif(not os.environ.get("IOI_TEST_SLURM"), reason="IOI_TEST_SLURM is not set; see .ci/slurm")
def test_study_runs_on_slurm(invoke_cli, tmp_path):
    status, output = invoke_cli(
        "ablate", "smoke", "--arms", "mkai", "--out", tmp_path, *make_set_flags(), "--slurm", "time=10"
    )
    assert status == 0, output
    assert [row["status"] for row in read_rows(tmp_path / "results.csv")] == ["done"] * 3


def test_misspelled_slurm_option_is_rejected(invoke_cli, tmp_path):
    status, output = invoke_cli("ablate", "smoke", "--out", tmp_path, "--slurm", "partiton=gpu")
    assert status == 2
    assert "Did you mean 'partition'" in output


def test_submitit_accepts_every_supported_option(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    submitit.SlurmExecutor(tmp_path).update_parameters(**dict.fromkeys(OPTION_NAMES, 1))
    with pytest.raises(ValueError, match="partiton"):
        submitit.SlurmExecutor(tmp_path).update_parameters(partiton="gpu")
