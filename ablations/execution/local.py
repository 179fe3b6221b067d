"""The worker pool interface, and a pool of local processes that divide the CPU cores or GPUs between them."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Protocol

from ablations.execution.job import Job, JobOutcome
from experiments.config import RunConfig, hardware
from ioi_lightning.errors import InputError
from ioi_lightning.runtime.parallel import OPENMP_SPIN_ENVIRONMENT, count_cores

WORKER_ENVIRONMENT = {
    # Packages named "experiments" or "conditioners" in the user's working directory must not shadow ours.
    "PYTHONSAFEPATH": "1",
    # By default glibc returns each freed activation to the kernel, which causes page faults on the next step.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**29),
    **OPENMP_SPIN_ENVIRONMENT,
}
_MAX_DEFAULT_CPU_WORKERS = 4

PollFunction = Callable[[], JobOutcome | None]
"""Returns a job's outcome without blocking, or None while the job runs."""


class WorkerPool(Protocol):
    """Executes up to ``size`` jobs concurrently."""

    size: int

    def start(self, job: Job, slot: int) -> PollFunction:
        """Start ``job`` in the free ``slot``."""

    def close(self) -> None:
        """Stop all running jobs."""


def list_visible_gpus() -> list[str]:
    """Return the identifiers of the visible GPUs, in the format of CUDA_VISIBLE_DEVICES."""
    import torch

    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible_devices.split(",")
    return [str(index) for index in range(torch.cuda.device_count())]


class LocalPool:
    """Persistent worker processes, which save seconds of imports per job. A worker that dies is replaced.

    Args:
        config: The config of the run with the most devices.
        size: The number of workers, or None to derive it from the hardware.
        job_count: The number of jobs, which limits the workers that are started in advance.
    """

    def __init__(self, config: RunConfig, size: int | None, job_count: int) -> None:
        if config.trainer.num_nodes > 1:
            raise InputError("Runs on several nodes need Slurm. Add --slurm, or set trainer.num_nodes=1.")
        self._devices_per_run = device_count = config.trainer.devices
        self._gpus: list[str] = []
        if hardware.resolve_device(config.trainer) == "cuda":
            self._gpus = list_visible_gpus()
            if len(self._gpus) < device_count:
                raise InputError(f"trainer.devices is {device_count}, but there are {len(self._gpus)} GPUs. Lower it.")
            default_size = len(self._gpus) // device_count
        elif config.backbone.pretrained:
            default_size = 1
        else:
            # Small models have a higher total throughput with one core per run than with several.
            default_size = min(_MAX_DEFAULT_CPU_WORKERS, max(1, count_cores() // device_count))
        self.size = size or default_size
        self._workers = {slot: self._spawn_worker(slot) for slot in range(min(self.size, job_count))}

    def start(self, job: Job, slot: int) -> PollFunction:
        """Send ``job`` to the worker of ``slot``, which is started if it is not running."""
        if slot in self._workers and self._workers[slot].poll() is not None:
            self._kill_worker(slot)
        if slot not in self._workers:
            self._workers[slot] = self._spawn_worker(slot)
        worker = self._workers[slot]
        requests = worker.stdin
        replies = worker.stdout
        assert requests is not None and replies is not None
        requests.write(json.dumps([job.model_dump_json(), self._count_threads(job)]).encode() + b"\n")
        requests.flush()

        def poll() -> JobOutcome | None:
            if failure := job.read_rank_failure():
                self._kill_worker(slot)
                return failure
            readable, _, _ = select.select([replies], [], [], 0)
            if not readable:
                return None
            if line := replies.readline():
                outcome = JobOutcome.model_validate_json(line)
            else:
                message = f"The worker died with status {worker.wait()}. If memory ran out, use fewer --workers."
                outcome = JobOutcome(status="failed", message=message)
            if job.world_size > 1 or outcome.status == "failed":
                self._kill_worker(slot)
            return job.read_rank_failure() or outcome

        return poll

    def close(self) -> None:
        """Kill all workers and their ranks."""
        for slot in list(self._workers):
            self._kill_worker(slot)

    def _count_threads(self, job: Job) -> int:
        # The thread count affects floating-point rounding, so it must not depend on the number of remaining jobs.
        is_exclusive = job.kind == "prepare" and not job.shard
        process_count = 1 if is_exclusive else self.size * job.world_size
        thread_count = max(1, count_cores() // process_count)
        return min(thread_count, int(os.environ.get("OMP_NUM_THREADS") or thread_count))

    def _spawn_worker(self, slot: int) -> subprocess.Popen[bytes]:
        environment = WORKER_ENVIRONMENT | dict(os.environ)
        if self._gpus:
            indices = range(slot * self._devices_per_run, (slot + 1) * self._devices_per_run)
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus[index % len(self._gpus)] for index in indices)
        # With a separate process group, Ctrl-C reaches only the parent, which then kills each worker with its ranks.
        command = [sys.executable, "-m", "ablations.execution.worker"]
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
        )

    def _kill_worker(self, slot: int) -> None:
        with self._workers.pop(slot) as worker, contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)
