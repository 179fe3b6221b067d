"""Run studies. Each set of weights is trained once, however many studies and evaluations use it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ablations.console import error_console
from ablations.execution.dispatch import dispatch_jobs, open_worker_pool
from ablations.execution.job import Job
from ablations.execution.local import WorkerPool
from ablations.output_directory import OutputDirectory
from ablations.report import open_report_manifest, write_report
from ablations.study import Grid, PlannedCell, StudyOverrides
from experiments.config.plan import Plan
from experiments.runs.directory import FAILURE_FILE, RunDirectory
from experiments.runs.export_repair import repair_export
from experiments.runs.planner import Planner
from experiments.runs.stable_phase import copy_stable_checkpoint, list_shorter_runs
from ioi_lightning.errors import InputError
from ioi_lightning.storage.atomic import write_text
from ioi_lightning.storage.exports import SPLIT_FILE


def plan_studies(
    studies: Sequence[str], overrides: StudyOverrides, planner: Planner | None = None
) -> list[tuple[Grid, list[PlannedCell]]]:
    """Validate ``studies``, print their notes, and return each one's grid and cells."""
    planner = planner or Planner()
    grids = [Grid(name, overrides, planner) for name in dict.fromkeys(studies)]
    planned_studies = [(grid, list(grid.plan_cells())) for grid in grids]
    grid_notes = [note for grid in grids for note in grid.notes]
    for note in dict.fromkeys(planner.notes + grid_notes):
        error_console.print(f"Note: {note}")
    return planned_studies


def ablate(
    studies: str | Path | Sequence[str | Path],
    out: str | Path,
    overrides: StudyOverrides | Mapping[str, Any] | None = None,
    workers: int | None = None,
    slurm: dict[str, Any] | None = None,
) -> list[Path]:
    """Train and evaluate the unfinished runs of ``studies``, and write the report.

    Args:
        studies: Names of bundled studies, or paths of study files.
        out: The output directory.
        overrides: The values that take precedence over the study files. A dictionary holds settings, and optionally
            the fields of ``StudyOverrides``, as in ``{"model.lr": 0.01, "seeds": [0, 1]}``.
        workers: The number of concurrent runs. By default it depends on the number of GPUs or CPU cores.
        slurm: sbatch options, by their submitit names. With None, runs execute on this machine.

    Returns:
        The directories of the runs that failed.
    """
    output_directory = OutputDirectory(out)
    open_report_manifest(output_directory)  # Fail before training if the report cannot be written.
    planner = Planner(output_directory.read_split_manifests())
    plans_by_id: dict[str, Plan] = {}
    study_names = [str(studies)] if isinstance(studies, str | Path) else list(map(str, studies))
    for grid, cells in plan_studies(study_names, StudyOverrides.parse(overrides), planner):
        output_directory.register_study(grid, cells)
        plans_by_id |= {cell.plan.id: cell.plan for cell in cells}
    plans = list(plans_by_id.values())
    repaired, failed = _repair_exports(output_directory, plans)
    if planned_jobs := _create_jobs(output_directory, plans, repaired, failed):
        with open_worker_pool(planned_jobs, len(planned_jobs), output_directory.path, workers, slurm) as pool:
            failed += _run_in_dependency_order(pool, planned_jobs, output_directory)
    write_report(output_directory, only_if_changed=True)
    return failed


def _repair_exports(output_directory: OutputDirectory, plans: Sequence[Plan]) -> tuple[list[Path], list[Path]]:
    """Repair the damaged exports of ``plans``. Return the directories of the repaired and of the unrepairable runs."""
    training_runs = output_directory.find_training_runs()
    backbones = [run.backbone_directory for run in training_runs.values() if run.backbone_directory.is_dir()]
    repaired = []
    unrepairable = []
    for weights_id, plan in {plan.weights_id: plan for plan in plans}.items():
        run = training_runs[weights_id]
        try:
            message = repair_export(plan, run, backbones)
        except InputError as error:
            error_console.print(str(error))
            unrepairable.append(run.path)
            continue
        if message:
            error_console.print(f"Note: {message}")
            repaired.append(run.path)
    return repaired, unrepairable


def _create_jobs(
    output_directory: OutputDirectory, plans: Sequence[Plan], repaired: Sequence[Path], unrepairable: Sequence[Path]
) -> list[tuple[Plan, Job]]:
    """Return a job for each plan that has no result yet, or whose export must be written again."""
    runs = output_directory.find_runs()
    training_runs = output_directory.find_training_runs()
    backbone_directories = {
        run.record.backbone: run.backbone_directory
        for run in training_runs.values()
        if run.path not in unrepairable and run.record and run.backbone_directory.is_dir()
    }
    planned_jobs = []
    # Jobs without training are short, so scheduling them last reduces idle time at the end.
    for plan in sorted(plans, key=lambda plan: not plan.is_trainable):
        run = runs[plan.id]
        training_run = training_runs[plan.weights_id]
        is_scored = run.status == "done"
        needs_export = training_run.path in repaired and not training_run.is_trained
        if training_run.path in unrepairable or (is_scored and not needs_export):
            continue
        job = Job(
            kind="run",
            name=str(training_run.path.relative_to(output_directory.path / "runs")).removesuffix(f"-{plan.weights_id}"),
            directory=run.path,
            weights_directory=training_run.path,
            config=plan.config,
            plan_id=plan.id,
            split_file=run.path / SPLIT_FILE,
            backbone_directory=backbone_directories.get(plan.backbone_id),
            export_only=is_scored,
        )
        planned_jobs.append((plan, job))
    return planned_jobs


def _run_in_dependency_order(
    pool: WorkerPool, planned_jobs: Sequence[tuple[Plan, Job]], output_directory: OutputDirectory
) -> list[Path]:
    """Run the jobs, and return the directories of the failed ones.

    A job starts after the jobs that train its weights or its smaller budgets, so it occupies no device while it waits.
    """
    training_runs = output_directory.find_training_runs().values()
    shorter_runs = {job.directory: list_shorter_runs(plan, training_runs) for plan, job in planned_jobs}
    waiting_jobs = [job for _, job in planned_jobs]
    untrained_jobs = [job for job in waiting_jobs if not RunDirectory(job.weights_directory).is_trained]
    training_jobs = {job.weights_directory: job for job in reversed(untrained_jobs)}
    unfinished_jobs = dict(training_jobs)
    failed = []

    def is_ready(job: Job) -> bool:
        if training_jobs.get(job.weights_directory) is job:
            return not any(run.path in unfinished_jobs for run in shorter_runs[job.directory])
        return job.weights_directory not in unfinished_jobs

    def generate_ready_jobs() -> Iterator[Job | None]:
        while waiting_jobs:
            job = next(filter(is_ready, waiting_jobs), None)
            if job is None:
                yield None
                continue
            waiting_jobs.remove(job)
            run = RunDirectory(job.weights_directory)
            training_job = training_jobs.get(run.path, job)
            if training_job is job or run.is_trained:
                copy_stable_checkpoint(run, shorter_runs[job.directory], timeout=0)
                yield job
            else:
                failed.append(_mark_failed(job, f"Its model did not finish training. See {training_job.directory}."))

    for job, outcome in dispatch_jobs(pool, generate_ready_jobs(), len(planned_jobs)):
        unfinished_jobs.pop(job.weights_directory, None)
        if outcome.status != "done":
            failed.append(_mark_failed(job, outcome.message))
    return failed


def _mark_failed(job: Job, message: str) -> Path:
    """Write the failure file, which a killed worker leaves unwritten, and return the job's directory."""
    if not (job.directory / FAILURE_FILE).exists():
        with contextlib.suppress(OSError):
            write_text(job.directory / FAILURE_FILE, message)
    return job.directory
