"""Hyperparameter searches: one Optuna study per arm, with equal trial counts, on the validation split only."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import Timeout

from ablations.console import error_console
from ablations.execution.trial_storage import open_storage
from ablations.output_directory import OutputDirectory
from ablations.search.arm import ArmSearch
from ablations.search.coordinator import Coordinator
from ablations.search.results import RESULT_FILES, write_results
from ablations.study import Grid, StudyOverrides
from ablations.study_file import MAX_RUNS
from experiments.runs.planner import Planner
from ioi_lightning.errors import InputError, make_unknown_name_error
from ioi_lightning.storage import cache
from ioi_lightning.storage.manifest import OutputManifest
from ioi_lightning.storage.records import Record

_RECORD_FILE = "search.json"
_JOURNAL_FILE = "search.journal"


class SearchRecord(Record):
    """Associates an output directory with its trials."""

    owner: str
    """A random id that tags this directory's trials, because several directories may share a database."""
    storage: str | None = None
    """A digest of the database URL, which may contain a password. Empty for the journal, and None in old records."""


def search(
    study: str | Path,
    out: str | Path,
    overrides: StudyOverrides | Mapping[str, Any] | None = None,
    trials: int | None = None,
    workers: int | None = None,
    storage: str | None = None,
    slurm: dict[str, Any] | None = None,
) -> list[Path]:
    """Run trials until every trainable arm has ``trials`` of them, and write best.yaml, trials.csv and the plots.

    Args:
        study: The name of a bundled study, or the path of a study file.
        out: The output directory.
        overrides: The values that take precedence over the study file, as for ``ablations.grid.ablate``.
        trials: The total number of trials per arm. Defaults to the study's ``search.trials``.
        workers: The number of concurrent trials. By default it depends on the number of GPUs or CPU cores.
        storage: A database URL. Defaults to a journal file in ``out``.
        slurm: sbatch options, by their submitit names. With None, trials execute on this machine.

    Returns:
        The directories of the trials that failed. The next call resumes them.
    """
    if trials is not None and not 1 <= trials <= MAX_RUNS:
        raise InputError(f"--trials is {trials}. Give a number from 1 to the limit of {MAX_RUNS}.")
    output_directory = OutputDirectory(out)
    manifest = OutputManifest(output_directory.path)
    record = _load_or_create_record(manifest, storage)
    searches = _plan_searches(str(study), StudyOverrides.parse(overrides))
    record_file = output_directory.path / _RECORD_FILE
    storage_location = storage or str(output_directory.path / _JOURNAL_FILE)
    trial_count = trials or searches[0].grid.study.search.trials
    try:
        with output_directory.get_lock("search", timeout=0):
            # Another search may have written the record while this one was being planned.
            record = SearchRecord.read_if_present(record_file) or record
            trial_storage = open_storage(storage_location)
            record.write(record_file)
            for arm_search in searches:
                arm_search.open_study(trial_storage)
            coordinator = Coordinator(searches, output_directory.path, storage_location, record.owner, trial_count)
            failed = coordinator.run_trials(workers, slurm)
            write_results(searches, trial_storage, record.owner, manifest)
            return failed
    except Timeout:
        raise InputError(
            f"Another search is running in {out}. Wait for it, or give it more --workers instead."
        ) from None


def _load_or_create_record(manifest: OutputManifest, storage: str | None) -> SearchRecord:
    """Return the directory's record, after checking that it matches ``storage`` and that the results are writable."""
    storage_digest = cache.compute_digest(storage) if storage else ""
    record = SearchRecord.read_if_present(manifest.directory / _RECORD_FILE)
    if record is None:
        manifest.check_writable(_RECORD_FILE, _JOURNAL_FILE)
    elif record.storage is None:
        manifest.register_existing(*RESULT_FILES)
    elif record.storage != storage_digest:
        raise InputError(
            f"{manifest.directory} holds a search with another --storage. Use that --storage, or another --out."
        )
    manifest.check_patterns_writable(*RESULT_FILES)
    return record or SearchRecord(owner=uuid.uuid4().hex, storage=storage_digest)


def _plan_searches(study: str, overrides: StudyOverrides) -> list[ArmSearch]:
    """Validate ``study``, print its notes, and return a search for each trainable arm."""
    planner = Planner()
    grid = Grid(study, overrides, planner, is_search=True)
    grid.check_arms_supported({})
    for name in grid.study.search.arm_spaces:
        if name not in grid.known_arms:
            raise make_unknown_name_error("arm", name, grid.known_arms, f"{study}, arm_spaces")
    searches = [ArmSearch(grid, arm) for arm in grid.arms]
    searches = [arm_search for arm_search in searches if arm_search.base_plan.is_trainable]
    if not searches:
        raise InputError(f"{study}: none of the arms trains, so there is nothing to search. Choose others with --arms.")
    for note in planner.notes:
        error_console.print(f"Note: {note}")
    if grid.axes:
        error_console.print("Note: A search does not vary the study's axes or budgets.")
    return searches
