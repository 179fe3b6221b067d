"""A serializable unit of work, and ``run_job``, which executes it in a local worker or on Slurm."""

import contextlib
import json
import time
import traceback
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from filelock import FileLock
from pydantic import Field

from experiments.config import ClassSpec, RunConfig
from experiments.runs.directory import FAILURE_FILE, TRAINING_LOCK_FILE, RunDirectory
from ioi_lightning.errors import InputError
from ioi_lightning.runtime import progress
from ioi_lightning.storage import hub
from ioi_lightning.storage.atomic import write_text
from ioi_lightning.storage.records import FrozenModel

if TYPE_CHECKING:
    from experiments.config.plan import Plan
    from experiments.runs.planner import Planner

PROGRESS_FILE = ".progress"
RANK_FAILURE_FILE = ".stopped"
_PROGRESS_INTERVAL_SECONDS = 0.3


class TrialReference(FrozenModel):
    """Identifies an Optuna trial across processes."""

    storage: str
    study: str
    trial_id: int
    prune_on: str | None
    """The objective that the pruner monitors, or None to disable pruning."""
    pruner: ClassSpec = ClassSpec(class_path="median")


class Job(FrozenModel):
    """Everything that a worker needs to execute a run, a search trial or the preparation of the cache."""

    kind: Literal["prepare", "run", "trial"]
    """A run is evaluated on the test split, and a trial on the validation split."""
    name: str
    directory: Path
    """The directory for the job's results."""
    weights_directory: Path
    """The run directory that holds the trained model, or will after training."""
    config: RunConfig
    plan_id: str
    """The plan's id at submission, with which the worker detects changed inputs."""
    split_file: Path | None = None
    """The stored split manifest. With None, the split is recomputed."""
    backbone_directory: Path | None = None
    """A small backbone that other runs in the same output directory have used."""
    export_only: bool = False
    """Complete the export of an evaluated run, and leave its result unchanged."""
    trial: TrialReference | None = None
    is_search: bool = False
    """Whether the job belongs to a search, which never reads the test split."""
    runs: tuple[Job, ...] = ()
    """For a preparation job, the jobs whose inputs it caches."""
    shard: tuple[int, int] | None = None
    """For a preparation job that encodes a subset of the episodes, the shard index and the shard count."""
    commits: dict[str, str] = Field(default_factory=dict)
    """The Hugging Face Hub commits that the submitting process resolved."""

    @property
    def is_single_device(self) -> bool:
        """Whether the job uses one device regardless of the trainer settings."""
        from experiments.config.plan import REFERENCE_ROWS

        return self.kind == "prepare" or self.config.scheme in REFERENCE_ROWS

    @property
    def world_size(self) -> int:
        """The number of processes that execute the job."""
        return 1 if self.is_single_device else self.config.trainer.world_size

    def write_rank_failure(self, outcome: JobOutcome, rank: int) -> None:
        """Record a failure of a distributed job, so that the pool stops the other ranks before their timeout.

        Only the first failure is kept, because later ones are its consequences.
        """
        if self.world_size == 1 or outcome.status not in ("failed", "refused"):
            return
        if rank:
            outcome = outcome.replace(message=f"Rank {rank}: {outcome.message}")
        with contextlib.suppress(OSError), (self.directory / RANK_FAILURE_FILE).open("x") as file:
            file.write(outcome.model_dump_json())

    def read_rank_failure(self) -> JobOutcome | None:
        """Return the outcome that ``write_rank_failure`` recorded, if any."""
        try:
            return JobOutcome.model_validate_json((self.directory / RANK_FAILURE_FILE).read_bytes())
        except OSError, ValueError:
            return None


class JobOutcome(FrozenModel):
    """How a job ended. The status "refused" stands for an ``InputError``."""

    status: Literal["done", "pruned", "diverged", "refused", "failed"]
    message: str = ""


def run_job(job: Job, rank: int = 0) -> JobOutcome:
    """Execute ``job`` unless it is complete, and convert any ``Exception`` into an outcome.

    A second process that receives the same job blocks until the first has finished.
    """
    try:
        with hub.pin_commits(job.commits), contextlib.ExitStack() as stack:
            if rank == 0:
                stack.enter_context(_acquire_directory(job))
            return JobOutcome(status="done") if _is_complete(job) else _execute(job)
    except Exception as error:
        with contextlib.suppress(OSError):  # The original error may be a full disk.
            # In a distributed job, only the first traceback shows the cause.
            if job.world_size == 1 or not (job.directory / FAILURE_FILE).exists():
                write_text(job.directory / FAILURE_FILE, traceback.format_exc())
        if isinstance(error, InputError):
            return JobOutcome(status="refused", message=str(error))
        if isinstance(error, FloatingPointError):
            return JobOutcome(status="diverged", message=str(error))
        return JobOutcome(status="failed", message=_format_error(error))


@cache
def get_worker_planner() -> Planner:
    """Return this process's planner, which keeps datasets open between jobs."""
    from experiments.runs.planner import Planner

    return Planner()


@contextlib.contextmanager
def _acquire_directory(job: Job) -> Iterator[None]:
    """Lock the job's directories, remove the files of failed attempts, and write progress to the progress file."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(FileLock(job.directory / ".lock"))
        if job.kind != "prepare" and not RunDirectory(job.weights_directory).is_trained:
            stack.enter_context(FileLock(job.weights_directory / TRAINING_LOCK_FILE))
        stack.enter_context(progress.capture_progress(_ProgressWriter(job.directory / PROGRESS_FILE)))
        for stale_file in [*job.directory.glob(".part-*"), job.directory / FAILURE_FILE]:
            stale_file.unlink(missing_ok=True)
        yield


def _is_complete(job: Job) -> bool:
    if job.export_only:
        return RunDirectory(job.weights_directory).is_trained
    return RunDirectory(job.directory).status == "done"


def _format_error(error: Exception) -> str:
    import torch

    from experiments.estimation.memory import OUT_OF_MEMORY_MESSAGE

    return OUT_OF_MEMORY_MESSAGE if isinstance(error, torch.OutOfMemoryError) else f"{type(error).__name__}: {error}"


def _rebuild_plan(job: Job) -> Plan:
    from ioi_lightning.data.splits.manifest import SplitManifest

    split_manifest = SplitManifest.read(job.split_file) if job.split_file else None
    plan = get_worker_planner()(job.config, split_manifest)
    if plan.id != job.plan_id:
        raise InputError("The data, the backbone or a plug-in changed after the study began. Run the command again.")
    return plan


def _execute(job: Job) -> JobOutcome:
    from experiments.runs.preparation import prepare_run
    from experiments.runs.reference_rows import score_reference
    from experiments.runs.run import Run

    if job.kind == "prepare":
        return _execute_preparation(job)
    plan = _rebuild_plan(job)
    if plan.is_reference:
        backbone, data = prepare_run(plan, shared_backbone_directory=job.backbone_directory)
        score_reference(plan, backbone, data, job.directory)
    elif job.trial:
        return _execute_trial(plan, job, job.trial)
    else:
        with Run(plan, job.weights_directory, (), job.directory, job.backbone_directory) as run:
            run.fit()
            if not job.export_only:
                run.score("test")
    return JobOutcome(status="done")


def _execute_trial(plan: Plan, job: Job, trial: TrialReference) -> JobOutcome:
    """Train a trial's model, and evaluate it on the validation split. A pruned or diverged trial keeps no weights."""
    import optuna

    from ablations.execution.optuna_classes import create_pruner
    from ablations.execution.pruning import StepPruningCallback
    from ablations.execution.trial_storage import open_storage
    from experiments.runs.run import Run

    callbacks = []
    if trial.prune_on:
        pruner = create_pruner(trial.pruner, plan.config.trainer.val_check_interval, plan.config.trainer.max_steps)
        study = optuna.load_study(study_name=trial.study, storage=open_storage(trial.storage), pruner=pruner)
        callbacks.append(StepPruningCallback(optuna.Trial(study, trial.trial_id), trial.prune_on))
    with Run(plan, job.weights_directory, callbacks, job.directory, job.backbone_directory) as run:
        try:
            run.fit()
        except (optuna.TrialPruned, FloatingPointError) as error:
            RunDirectory(job.weights_directory).delete_weights()
            if isinstance(error, FloatingPointError):
                raise
            return JobOutcome(status="pruned")
        run.score("validation")
    return JobOutcome(status="done")


def _execute_preparation(job: Job) -> JobOutcome:
    from ablations.execution.preparation import RunInputs, fill_cache
    from ioi_lightning.data.caches.latents import Shard

    run_inputs = [
        RunInputs(
            plan=_rebuild_plan(target),
            run=RunDirectory(target.weights_directory),
            backbone_directory=target.backbone_directory,
            evaluation_split="validation" if target.is_search else "test",
        )
        for target in job.runs
    ]
    fill_cache(run_inputs, Shard(*job.shard) if job.shard else None)
    return JobOutcome(status="done")


class _ProgressWriter:
    """Writes rate-limited progress to a file, because the process that displays it may be on another machine."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._last_write_time = 0.0

    def __call__(self, stage: str, completed: int, total: int) -> None:
        if time.monotonic() - self._last_write_time > _PROGRESS_INTERVAL_SECONDS:
            self._last_write_time = time.monotonic()
            write_text(self._path, json.dumps([stage, completed, total]))
