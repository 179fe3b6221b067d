"""Open a worker pool, submit jobs to it, and display their progress."""

import contextlib
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ablations.console import ProgressBars, error_console
from ablations.execution import slurm_options
from ablations.execution.job import PROGRESS_FILE, RANK_FAILURE_FILE, Job, JobOutcome
from ablations.execution.local import LocalPool, PollFunction, WorkerPool, list_visible_gpus
from experiments.config import RunConfig, hardware
from experiments.config.plan import Plan
from experiments.runs.directory import RunDirectory
from ioi_lightning.errors import InputError
from ioi_lightning.storage import hub

_MAX_SHARDS = 8
"""The limit on parallel encoding jobs, unless a single run uses more devices."""
_POLL_INTERVAL_SECONDS = 0.05


@contextlib.contextmanager
def open_worker_pool(
    planned_jobs: Sequence[tuple[Plan, Job]],
    job_count: int,
    output_directory: Path,
    worker_count: int | None,
    slurm: dict[str, Any] | None,
) -> Iterator[WorkerPool]:
    """Open a worker pool and fill the cache, so that invalid data stops a study before any arm trains.

    Args:
        planned_jobs: The jobs whose inputs are cached, each with its plan.
        job_count: The number of jobs that will be submitted.
        output_directory: Receives the logs of Slurm and of the preparation jobs.
        worker_count: The number of concurrent jobs, or None for the pool's default.
        slurm: sbatch options, or None for local worker processes.
    """
    configs = [job.config for _, job in planned_jobs]
    config = max(configs, key=lambda config: (config.trainer.world_size, bool(config.backbone.pretrained)))
    if slurm is not None:
        slurm = slurm_options.resolve_options(slurm, config.trainer)
        download_models(planned_jobs)

    def create_pool(config: RunConfig, size: int | None, job_count: int) -> WorkerPool:
        if slurm is None:
            return LocalPool(config, size, job_count)
        from ablations.execution.slurm import SlurmPool

        return SlurmPool(output_directory / "slurm", slurm, size)

    preparation_job = _create_preparation_job(planned_jobs, output_directory / ".prepare")
    with contextlib.closing(create_pool(config, worker_count, job_count)) as pool:
        world_size = config.trainer.world_size
        device_count = min(pool.size, job_count) * world_size
        shard_count = min(device_count, max(_MAX_SHARDS, world_size))
        if slurm is None and hardware.resolve_device(config.trainer) == "cuda":
            shard_count = min(shard_count, len(list_visible_gpus()))
        # Only pretrained autoencoders are sharded. The small one is fast, and is trained during the preparation.
        if shard_count > 1 and any(plan.pretrained and not _is_trained(job) for plan, job in planned_jobs):
            shard_config = config.replace(trainer=config.trainer.replace(devices=1, num_nodes=1))
            shard_jobs = [
                preparation_job.replace(shard=(index, shard_count), directory=preparation_job.directory / str(index))
                for index in range(shard_count)
            ]
            with contextlib.closing(create_pool(shard_config, shard_count, shard_count)) as shard_pool:
                _run_preparation(shard_pool, shard_jobs)
        _run_preparation(pool, [preparation_job])
        yield pool


def download_models(planned_jobs: Sequence[tuple[Plan, Job]]) -> None:
    """Download the models that the jobs read, since compute nodes may be offline. Planning downloaded the data."""
    from experiments.runs.preparation import download_stage_files, load_metrics

    plans = [plan for plan, _ in planned_jobs]
    for metrics in {plan.config.metrics for plan in plans}:
        load_metrics(metrics)
    for backbone in {plan.pretrained for plan in plans if plan.pretrained}:
        backbone.download_all()
    for plan, job in planned_jobs:
        run = RunDirectory(job.weights_directory)
        if not run.is_trained:
            download_stage_files(plan, has_backbone=bool(job.backbone_directory) or run.backbone_directory.is_dir())


def dispatch_jobs(
    pool: WorkerPool, jobs: Iterable[Job | None], job_count: int, slot_count: int | None = None, quiet: bool = False
) -> Iterator[tuple[Job, JobOutcome]]:
    """Run ``jobs`` on ``pool``, and yield each with its outcome in order of completion.

    Args:
        pool: The workers.
        jobs: Consumed lazily, when a slot is free, so a generator can depend on earlier outcomes. It may
            yield None while its next job waits for a running one.
        job_count: The total for the progress display.
        slot_count: The number of concurrent jobs. Defaults to ``pool.size``.
        quiet: Omit the overall progress bar and the line for each finished job.
    """
    pending_jobs = iter(jobs)
    finished_count = 0
    running: dict[int, tuple[Job, PollFunction, float]] = {}
    with ProgressBars() as bars:
        while True:
            for slot in range(slot_count or pool.size):
                if slot not in running and (job := next(pending_jobs, None)):
                    running[slot] = job, _start_job(pool, job, slot), time.monotonic()
            if not running:
                return
            if not quiet:
                bars.update_bar("all", "all runs", finished_count, job_count)
            time.sleep(_POLL_INTERVAL_SECONDS)
            for slot, (job, poll, start_time) in list(running.items()):
                outcome = poll()
                if outcome is None:
                    stage, completed, total = _read_progress(job)
                    bars.update_bar(slot, stage if quiet else f"{job.name}: {stage}", completed, total)
                    continue
                del running[slot]
                bars.remove_bar(slot)
                finished_count += 1
                if not quiet:
                    summary = f"{job.name}: {outcome.status} in {time.monotonic() - start_time:.0f} s."
                    error_console.print(f"[{finished_count}/{job_count}] {summary} {outcome.message}".strip())
                yield job, outcome


def _is_trained(job: Job) -> bool:
    return RunDirectory(job.weights_directory).is_trained


def _create_preparation_job(planned_jobs: Sequence[tuple[Plan, Job]], directory: Path) -> Job:
    """Return a job that caches the inputs of ``planned_jobs``. All seeds of a variant read the same inputs."""
    distinct_jobs = {(plan.variant_id, _is_trained(job)): job for plan, job in planned_jobs}
    runs = tuple(distinct_jobs.values())
    return runs[0].replace(kind="prepare", name="preparing", directory=directory, runs=runs, trial=None)


def _run_preparation(pool: WorkerPool, jobs: Sequence[Job]) -> None:
    for _, outcome in dispatch_jobs(pool, jobs, len(jobs), slot_count=len(jobs), quiet=True):
        if outcome.status != "done":
            raise InputError(outcome.message)


def _start_job(pool: WorkerPool, job: Job, slot: int) -> PollFunction:
    for stale_file in (PROGRESS_FILE, RANK_FAILURE_FILE):
        (job.directory / stale_file).unlink(missing_ok=True)
    return pool.start(job.replace(commits=hub.get_resolved_commits()), slot)


def _read_progress(job: Job) -> tuple[str, int, int]:
    """Return the job's current stage, and the completed and total step counts of that stage."""
    try:
        stage, completed, total = json.loads((job.directory / PROGRESS_FILE).read_text())
    except OSError, ValueError:
        return "starting", 0, 1
    return stage, completed, total
