"""Share the stable phase of the warmup-stable-decay schedule between runs that differ only in ``trainer.max_steps``.

Each run writes ``stable.ckpt`` before its decay, and a longer run resumes from a copy of it. Resuming is exact, so the
copy saves time and changes no result.
"""

import shutil
from collections.abc import Iterable
from contextlib import suppress

from filelock import FileLock, Timeout

from experiments.config.budgets import compute_stable_id
from experiments.config.plan import Plan
from experiments.runs.directory import TRAINING_LOCK_FILE, RunDirectory
from ioi_lightning.errors import InputError
from ioi_lightning.storage.atomic import atomic_write
from ioi_lightning.storage.checkpoints import read_checkpoint


def list_shorter_runs(plan: Plan, runs: Iterable[RunDirectory]) -> list[RunDirectory]:
    """Return those of ``runs`` whose stable phase ``plan`` continues, longest first."""
    stable_id = compute_stable_id(plan)
    if not stable_id:
        return []
    runs_by_steps = {
        run.record.config["trainer"]["max_steps"]: run
        for run in runs
        if run.record and run.record.stable_id == stable_id
    }
    shorter_steps = [steps for steps in runs_by_steps if steps < plan.config.trainer.max_steps]
    return [runs_by_steps[steps] for steps in sorted(shorter_steps, reverse=True)]


def copy_stable_checkpoint(run: RunDirectory, shorter_runs: Iterable[RunDirectory], timeout: float = -1) -> None:
    """Make the first intact stable checkpoint of ``shorter_runs`` the checkpoint of ``run``, unless it has started.

    ``timeout`` is the number of seconds to wait for another process that holds the run, and -1 waits indefinitely.
    """
    for shorter_run in shorter_runs:
        with suppress(Timeout, InputError), FileLock(run.path / TRAINING_LOCK_FILE, timeout=timeout):
            if run.is_trained or run.checkpoint_path.exists():
                return
            read_checkpoint(shorter_run.stable_checkpoint_path)  # raises InputError if it is missing or damaged
            with atomic_write(run.checkpoint_path) as temp_path:
                shutil.copyfile(shorter_run.stable_checkpoint_path, temp_path)
