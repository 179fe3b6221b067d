"""Execute jobs on Slurm through submitit. A job that is preempted or times out is requeued and resumes."""

import contextlib
import math
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

import submitit

from ablations.execution.job import Job, JobOutcome, run_job
from ablations.execution.local import WORKER_ENVIRONMENT, PollFunction
from ablations.execution.slurm_options import SlurmOptions, limit_to_one_device
from ioi_lightning.errors import InputError

_MAX_REQUEUES = 100
_DEFAULT_POOL_SIZE = 32
_QUEUE_POLL_SECONDS = 20
_RESULT_TIMEOUT_SECONDS = 3 * _QUEUE_POLL_SECONDS
"""On a shared file system, a job's result can appear some time after the job has left the queue."""
_ENVIRONMENT = WORKER_ENVIRONMENT | {"HF_HUB_OFFLINE": "1"}
"""Compute nodes are often offline, so the submitting process downloads all files."""


class _SlurmTask:
    """The callable that submitit executes on each rank."""

    def __call__(self, job: Job) -> JobOutcome:
        environment = submitit.JobEnvironment()
        rank = environment.global_rank
        # SIGTERM announces a preemption, and on submitit's user signal rank 0 requeues the job and exits.
        # The connection errors that follow on the other ranks are not failures of the job.
        requeue_signals = [signal.SIGTERM, environment._usr_sig()] if rank else [signal.SIGTERM]
        is_requeued = threading.Event()
        for signal_number in requeue_signals:
            signal.signal(signal_number, lambda *_: is_requeued.set())
        outcome = run_job(job, rank)
        if is_requeued.is_set() and outcome.status == "failed":
            sys.exit(1)
        job.write_rank_failure(outcome, rank)
        return outcome

    def checkpoint(self, job: Job) -> submitit.helpers.DelayedSubmission:
        """Return the submission that submitit requeues."""
        return submitit.helpers.DelayedSubmission(self, job)


class SlurmPool:
    """A worker pool that submits each job with sbatch.

    Args:
        log_directory: The directory for submitit's files.
        options: The sbatch options of a training run, from ``slurm_options.resolve_options``.
        size: The maximum number of submitted jobs, or None for the default.
    """

    def __init__(self, log_directory: Path, options: SlurmOptions, size: int | None) -> None:
        self.size = size or _DEFAULT_POOL_SIZE
        self._log_directory = log_directory
        self._options = options
        self._active_jobs: dict[str, Any] = {}
        self._queued_ids: list[str] = []
        self._last_query_time = -math.inf

    def start(self, job: Job, slot: int) -> PollFunction:
        """Submit ``job``. Slurm chooses the nodes, so ``slot`` is unused."""
        slurm_job = self._submit(job)
        self._active_jobs[slurm_job.job_id] = slurm_job
        first_task = slurm_job.task(0) if job.world_size > 1 else slurm_job
        last_queued_time = time.monotonic()

        # submitit's done() does not detect a killed job unless Slurm's accounting is enabled.
        def poll() -> JobOutcome | None:
            nonlocal last_queued_time
            if failure := job.read_rank_failure():
                self._active_jobs.pop(slurm_job.job_id).cancel(check=False)
                return failure
            if self._is_queued(slurm_job.job_id):
                last_queued_time = time.monotonic()
            has_result = first_task.paths.result_pickle.exists()
            if not has_result and time.monotonic() - last_queued_time < _RESULT_TIMEOUT_SECONDS:
                return None
            del self._active_jobs[slurm_job.job_id]
            with contextlib.suppress(Exception):
                if has_result and (outcome := first_task.result()):
                    if outcome.status != "done":  # The other ranks may be blocked in a collective operation.
                        slurm_job.cancel(check=False)
                    return job.read_rank_failure() or outcome
            message = f"Slurm job {slurm_job.job_id} returned no result. See {first_task.paths.stderr}."
            return JobOutcome(status="failed", message=message)

        return poll

    def close(self) -> None:
        """Cancel all unfinished jobs."""
        for slurm_job in self._active_jobs.values():
            slurm_job.cancel(check=False)

    def _submit(self, job: Job) -> submitit.Job[JobOutcome]:
        executor = submitit.SlurmExecutor(self._log_directory, max_num_timeout=_MAX_REQUEUES)
        options = limit_to_one_device(self._options) if job.is_single_device else self._options
        node_count = job.config.trainer.num_nodes if job.world_size > 1 else 1
        executor.update_parameters(
            **options,
            nodes=node_count,
            ntasks_per_node=job.world_size // node_count,
            setup=[f"export {name}={value}" for name, value in _ENVIRONMENT.items()],
            srun_args=["--kill-on-bad-exit=1"],  # A killed rank cannot record its own failure.
        )
        try:
            return executor.submit(_SlurmTask(), job)
        except submitit.core.utils.FailedJobError as error:
            raise InputError(f"sbatch rejected the job: {str(error).strip()}. Check the options of --slurm.") from None

    def _is_queued(self, job_id: str) -> bool:
        """Return whether squeue lists ``job_id``. If squeue fails, all active jobs count as queued."""
        if time.monotonic() - self._last_query_time > _QUEUE_POLL_SECONDS:
            result = subprocess.run(["squeue", "--me", "--noheader", "--format=%i"], capture_output=True, text=True)
            self._last_query_time = time.monotonic()
            self._queued_ids = result.stdout.split() if result.returncode == 0 else list(self._active_jobs)
        return job_id in self._queued_ids
