"""A local worker process. It reads one job per line from standard input, and exits when its parent does."""

import atexit
import gc
import json
import os
import signal
import sys
import threading
from queue import Queue

from ablations.execution.job import Job, run_job

_JOB_VARIABLE = "IOI_JOB"
"""The environment variable that passes the job to the additional ranks that Lightning starts."""


def _run_additional_rank(job: Job, rank: int) -> None:
    outcome = run_job(job, rank)
    job.write_rank_failure(outcome, rank)
    sys.exit(outcome.status != "done")


def _read_requests(requests: Queue[str]) -> None:
    """Queue the lines of standard input. End of file means that the parent is gone, so kill the process group."""
    for line in sys.stdin:
        requests.put(line)
    os.killpg(0, signal.SIGKILL)


def _import_libraries() -> None:
    """Import what a job needs with garbage collection paused, which saves about a third of the time."""
    gc.disable()
    from diffusers import ModelMixin  # noqa: F401

    import experiments.runs.run  # noqa: F401

    gc.freeze()  # Later collections skip the libraries' objects.
    gc.enable()
    atexit.register(gc.unfreeze)  # Otherwise native extensions report the frozen objects as leaks.


def serve_jobs() -> None:
    """Execute jobs until standard input closes, and write each outcome as a line of JSON to standard output."""
    if _JOB_VARIABLE in os.environ:
        _import_libraries()
        _run_additional_rank(Job.model_validate_json(os.environ[_JOB_VARIABLE]), int(os.environ["LOCAL_RANK"]))
    # Reserve the original standard output for replies, and redirect all other output to standard error.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    requests: Queue[str] = Queue()
    threading.Thread(target=_read_requests, args=(requests,), daemon=True).start()
    _import_libraries()  # Before the first request, so that it overlaps with the preparation job.
    import torch

    while True:
        job_json, thread_count = json.loads(requests.get())
        job = Job.model_validate_json(job_json)
        if job.world_size > 1:  # The JSON of a preparation job can exceed the size limit of the environment.
            os.environ[_JOB_VARIABLE] = job_json
        os.environ["OMP_NUM_THREADS"] = str(thread_count)
        torch.set_num_threads(thread_count)
        print(run_job(job).model_dump_json(), file=replies)


if __name__ == "__main__":
    serve_jobs()
