"""Slurm options, rank failures, and the preparation that precedes a study's jobs."""

import os
import signal
from types import SimpleNamespace

import pytest
import submitit

from ablations.execution import dispatch, slurm
from ablations.execution.job import JobOutcome, run_job
from ablations.execution.slurm_options import limit_to_one_device, parse_time_limit, resolve_options
from experiments.config import TrainerSettings, load_preset
from ioi_lightning import InputError
from ioi_lightning.data.caches.encoder import TrackEncoder
from tests.helpers import InProcessPool, make_job, make_smoke_plan

SMALL_DATASET_SETTINGS = {"data.sim.episodes": 7, "data.future": 4, "data.clip_stride": 40, "data.split.test": 0.3}


@pytest.fixture
def mock_slurm(monkeypatch, tmp_path):
    """Replace job submission, and record the sbatch scripts and the ids of the cancelled jobs."""
    calls = SimpleNamespace(scripts=[], cancelled=[])

    def submit(executor, *_):
        calls.scripts.append(executor._make_submission_file_text("python", "uid"))
        job = SimpleNamespace(job_id="1", paths=SimpleNamespace(result_pickle=tmp_path / "absent"))
        job.task = lambda _: job
        job.cancel = lambda check: calls.cancelled.append(job.job_id)
        return job

    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(submitit.SlurmExecutor, "submit", submit)
    monkeypatch.setattr(slurm.SlurmPool, "_is_queued", lambda *_: True)
    return calls


@pytest.mark.parametrize(
    ("time", "expected"),
    [(90, 90), ("10:30", 11), ("24:00:00", 1440), ("2-12", 3600), ("1-0:30", 1470), ("1-01:00:01", 1501)],
)
def test_time_limit_is_converted_to_minutes(time, expected, mock_slurm):
    assert resolve_options({"time": time}, TrainerSettings())["time"] == expected


@pytest.mark.parametrize("time", ["24h", "0", True, "1:2:3:4", "UNLIMITED"])
def test_invalid_time_limit_is_rejected(time):
    with pytest.raises(InputError, match="24:00:00"):
        parse_time_limit(time)


def test_gpu_preset_requires_enough_gpus(mock_slurm):
    trainer = load_preset("paper").trainer.replace(devices=8)
    for options in ({}, {"gpus_per_node": 4}, {"gres": "gpu:a100:2"}, {"gres": "scratch:100"}):
        with pytest.raises(InputError, match="Add gpus_per_node=8"):
            resolve_options(options, trainer)
    for options in ({"gpus_per_node": "h100:8"}, {"gres": "scratch:1,gpu:8"}):
        assert resolve_options(options, trainer).items() >= options.items()
    assert resolve_options({"gpus_per_task": 1}, trainer.replace(devices=1))["gpus_per_task"] == 1
    with pytest.raises(InputError, match="Replace it with gpus_per_node=8"):
        resolve_options({"gpus_per_task": 1}, trainer)


def test_single_device_jobs_request_one_gpu_and_all_jobs_are_offline(mock_slurm, tmp_path):
    pool = slurm.SlurmPool(tmp_path, resolve_options({"gpus_per_node": 8, "exclusive": True}, TrainerSettings()), 1)
    for scheme in ("mkai", "codec"):
        pool.start(make_job(make_smoke_plan(scheme, {"trainer.devices": 4}), tmp_path), 0)
    run_script, reference_script = mock_slurm.scripts
    assert "--gpus-per-node=8" in run_script
    assert "--ntasks-per-node=4" in run_script
    assert "--exclusive" in run_script
    assert "--gpus-per-node=1" in reference_script
    assert "--ntasks-per-node=1" in reference_script
    assert "--exclusive" not in reference_script
    assert all("export HF_HUB_OFFLINE=1" in script for script in mock_slurm.scripts)
    assert limit_to_one_device({"gres": "gpu:a100:8,scratch:50"}) == {"gres": "gpu:a100:1,scratch:50"}


def run_as_rank(rank, job, monkeypatch, execute):
    environment = SimpleNamespace(global_rank=rank, _usr_sig=lambda: signal.SIGUSR2)
    monkeypatch.setattr(submitit, "JobEnvironment", lambda: environment)
    monkeypatch.setattr("ablations.execution.job._execute", execute)
    original_handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in (signal.SIGUSR2, signal.SIGTERM)
    }
    try:
        slurm._SlurmTask()(job)
    finally:
        for signal_number, handler in original_handlers.items():
            signal.signal(signal_number, handler)


def test_first_rank_failure_cancels_the_job_but_a_requeue_does_not(mock_slurm, tmp_path, monkeypatch):
    job = make_job(make_smoke_plan(changes={"trainer.devices": 2}), tmp_path)
    poll = slurm.SlurmPool(tmp_path, {}, 1).start(job, 0)

    def raise_connection_error(_):
        raise ConnectionError("closed by peer")

    def simulate_requeue(job):
        os.kill(os.getpid(), signal.SIGUSR2)
        raise_connection_error(job)

    with pytest.raises(SystemExit):
        run_as_rank(1, job, monkeypatch, simulate_requeue)
    assert poll() is None
    run_as_rank(1, job, monkeypatch, lambda _: 1 / 0)
    run_as_rank(0, job, monkeypatch, raise_connection_error)
    assert poll() == JobOutcome(status="failed", message="Rank 1: ZeroDivisionError: division by zero")
    assert mock_slurm.cancelled == ["1"]


@pytest.mark.slow
def test_encoding_is_sharded_over_devices_without_duplicates(wan22, tmp_path, monkeypatch):
    monkeypatch.setenv("IOI_CACHE", str(tmp_path / "cache"))
    plan = make_smoke_plan(
        "none", SMALL_DATASET_SETTINGS | {"backbone.pretrained": str(wan22), "model.lora_rank": 1, "trainer.devices": 2}
    )
    clip_counts_by_shard = {}

    class CountingPool(InProcessPool):
        def start(self, job, slot):
            clip_counts_by_shard[job.shard] = 0
            return super().start(job, slot)

    def encode(self, clips, original=TrackEncoder._encode):
        clip_counts_by_shard[list(clip_counts_by_shard)[-1]] += len(clips)
        return original(self, clips)

    monkeypatch.setattr(dispatch, "LocalPool", CountingPool)
    monkeypatch.setattr(TrackEncoder, "_encode", encode)
    with dispatch.open_worker_pool([(plan, make_job(plan, tmp_path / "run"))], 1, tmp_path, None, None):
        assert clip_counts_by_shard == {(0, 2): 8, (1, 2): 6, None: 0}, "7 episodes, with 2 clips each"


def test_all_models_are_downloaded_before_submission(wan21, mock_slurm, tmp_path, monkeypatch):
    requested_names = []

    def snapshot_download(repo_id, allow_patterns, **options):
        requested_names.extend(allow_patterns)
        return wan21

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("experiments.runs.preparation.Scorer", lambda names, _: requested_names.extend(names))
    plan = make_smoke_plan(changes={"backbone.pretrained": "lab/wan", "metrics.test": ["fvd_vjepa2"]})
    job = make_job(plan, tmp_path)
    requested_names.clear()

    def start(pool, job, slot):
        assert {"transformer/*", "vae/*", "text_encoder/*", "tokenizer/*", "fvd_vjepa2"} <= set(requested_names)
        assert job.commits["model lab/wan@main"] == wan21.name
        return lambda: JobOutcome(status="refused", message="submitted")

    monkeypatch.setattr(slurm.SlurmPool, "start", start)
    with pytest.raises(InputError, match="submitted"), dispatch.open_worker_pool([(plan, job)], 1, tmp_path, None, {}):
        pass


def test_refiner_feature_extractor_is_downloaded_before_submission(tmp_path, monkeypatch):
    requested_ids = []
    monkeypatch.setattr("ioi_lightning.storage.hub.download_file", lambda hub_id, _: requested_ids.append(hub_id))
    plan = make_smoke_plan(changes={"backbone.small.restorer_steps": 2})
    dispatch.download_models([(plan, make_job(plan, tmp_path))])
    assert len(requested_ids) == 1 and "resnet18" in requested_ids[0]


def test_run_that_exceeds_memory_is_rejected_before_encoding(wan22, tmp_path, monkeypatch):
    monkeypatch.setattr("ablations.execution.preparation.get_memory_bytes", lambda _: 1000)
    monkeypatch.setattr(TrackEncoder, "_encode", lambda *_: pytest.fail("encoded"))
    job = make_job(make_smoke_plan("adaln", {"backbone.pretrained": str(wan22)}), tmp_path)
    outcome = run_job(job.replace(kind="prepare", runs=(job,)))
    assert outcome.status == "refused"
    assert "The arm 'adaln' needs about" in outcome.message
