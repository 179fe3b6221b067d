"""Drive Optuna's ask-and-tell interface from one process, so that no trial runs twice and the count is exact."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from ablations.console import error_console
from ablations.execution.dispatch import dispatch_jobs, open_worker_pool
from ablations.execution.job import Job, JobOutcome, TrialReference
from ablations.search.arm import ArmSearch
from experiments.config.plan import Plan
from experiments.runs.directory import RUN_FILE, RunDirectory
from ioi_lightning.errors import InputError, make_unknown_name_error


class Coordinator:
    """Creates the trials of all arms, dispatches them as jobs, and records their results.

    The caller must hold the search lock of ``output_directory``.

    Args:
        searches: One search per arm, each with its study open.
        output_directory: The parent of the directory ``trials``.
        storage_location: The database URL or journal path, which workers open for pruning.
        owner: The id that tags this directory's trials in a shared database.
        trial_count: The total number of trials per arm.
    """

    def __init__(
        self, searches: list[ArmSearch], output_directory: Path, storage_location: str, owner: str, trial_count: int
    ) -> None:
        self._searches = searches
        self._output_directory = output_directory
        self._storage_location = storage_location
        self._owner = owner
        self._trial_count = trial_count
        self._running_trials: dict[Path, tuple[ArmSearch, int]] = {}
        self._backbone_directories: dict[str, Path] = {}
        self._weights_directories: dict[str, Path] = {}
        for file in sorted(output_directory.glob(f"trials/*/{RUN_FILE}")):
            run = RunDirectory(file.parent)
            if run.record is None:
                continue
            # An unfinished trial's backbone is used only if there is no other, because pruning deletes it.
            is_preferred = run.is_trained or run.record.backbone not in self._backbone_directories
            if is_preferred and run.backbone_directory.is_dir():
                self._backbone_directories[run.record.backbone] = run.backbone_directory
            if run.export_directory.exists():
                self._weights_directories[run.record.weights] = run.path

    def run_trials(self, worker_count: int | None, slurm: dict[str, Any] | None) -> list[Path]:
        """Resume the interrupted trials and run the remaining ones. Return the directories of the failed trials."""
        # No other process can hold the lock, so this directory's trials in the state RUNNING were interrupted.
        interrupted_trials = [
            (search, optuna.Trial(search.study, trial._trial_id))
            for search in self._searches
            for trial in search.study.get_trials(states=[TrialState.RUNNING])
            if trial.user_attrs.get("owner", self._owner) == self._owner
        ]
        new_trial_count = sum(max(0, self._trial_count - len(search.study.trials)) for search in self._searches)
        job_count = len(interrupted_trials) + new_trial_count
        if not job_count:
            return []
        # These jobs only specify the inputs to cache, and are never executed.
        placeholder = self._output_directory / ".prepare"
        base_plans = [search.base_plan for search in self._searches]
        base_jobs = [(plan, self._create_job(plan, "", placeholder, placeholder)) for plan in base_plans]
        failed = []
        with open_worker_pool(base_jobs, job_count, self._output_directory, worker_count, slurm) as pool:
            for job, outcome in dispatch_jobs(pool, self._generate_jobs(interrupted_trials), job_count):
                self._record_outcome(job, outcome)
                if outcome.status in ("refused", "failed"):
                    failed.append(job.directory)
        return failed

    def _generate_jobs(self, interrupted_trials: list[tuple[ArmSearch, optuna.Trial]]) -> Iterator[Job]:
        """Yield jobs for ``interrupted_trials``, and then for new trials of the arm that has the fewest."""
        for search, trial in interrupted_trials:
            if job := self._start_trial(search, trial):
                yield job
        while True:
            search = min(self._searches, key=lambda search: len(search.study.trials))
            if len(search.study.trials) >= self._trial_count:
                return
            if job := self._start_trial(search, search.create_trial()):
                yield job

    def _start_trial(self, search: ArmSearch, trial: optuna.Trial) -> Job | None:
        """Sample the settings of ``trial``, and return its job. Return None if the settings are invalid."""
        trial.set_user_attr("owner", self._owner)
        name = f"{search.arm.name} trial {trial.number}"
        try:
            plan = search.plan_trial(search.suggest_settings(trial))
        except InputError as error:  # Individually valid values can be invalid in combination.
            error_console.print(f"{name}: {error}")
            search.finish_trial(trial.number, TrialState.FAIL)
            return None
        scores_id = plan.get_scores_id("validation")
        directory = self._output_directory / "trials" / f"{search.study.study_name}-{trial.number}-{scores_id}"
        RunDirectory(directory).initialize(plan, search.arm.name, scores_id)
        self._running_trials[directory] = search, trial.number
        reference = TrialReference(
            storage=self._storage_location,
            study=search.study.study_name,
            trial_id=trial._trial_id,
            prune_on=search.objectives[0] if len(search.objectives) == 1 else None,
            pruner=search.grid.study.search.pruner,
        )
        # Trials that differ only in sampling settings share one trained model.
        weights_directory = self._weights_directories.setdefault(plan.weights_id, directory)
        return self._create_job(plan, name, directory, weights_directory).replace(trial=reference)

    def _create_job(self, plan: Plan, name: str, directory: Path, weights_directory: Path) -> Job:
        return Job(
            kind="trial",
            name=name,
            directory=directory,
            weights_directory=weights_directory,
            config=plan.config,
            plan_id=plan.id,
            backbone_directory=self._backbone_directories.get(plan.backbone_id),
            is_search=True,
        )

    def _record_outcome(self, job: Job, outcome: JobOutcome) -> None:
        """Report ``outcome`` to Optuna. A failed job's trial stays RUNNING, so that the next search resumes it."""
        search, trial_number = self._running_trials.pop(job.directory)
        if outcome.status == "done":
            metrics = RunDirectory(job.directory).result.metrics
            for name in search.objectives:
                if name not in metrics:
                    raise make_unknown_name_error("objective for this data", name, metrics)
            search.finish_trial(trial_number, TrialState.COMPLETE, [metrics[name] for name in search.objectives])
        elif outcome.status == "pruned":
            search.finish_trial(trial_number, TrialState.PRUNED)
        elif outcome.status == "diverged":
            search.finish_trial(trial_number, TrialState.FAIL)
