"""The output directory of studies: one run directory per set of weights, and one record per study."""

import glob
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from ablations.labels import find_constant_axes, format_label
from ablations.records import BUDGET_AXIS, Cell, StudyRecord
from experiments.config import Overrides, flatten_config, setting_categories
from experiments.reporting.filenames import slugify
from experiments.runs.directory import EXTENSION_PREFIX, RUN_FILE, RunDirectory
from ioi_lightning.errors import InputError
from ioi_lightning.storage import cache
from ioi_lightning.storage.exports import SPLIT_FILE

if TYPE_CHECKING:
    from ablations.study import Grid, PlannedCell
    from ioi_lightning.data.splits.manifest import SplitManifest


class OutputDirectory:
    """The directory that ``--out`` names.

    It contains::

        studies/STUDY-DIGEST.json           a StudyRecord
        runs/ARM-seedN-WEIGHTS_ID/          a training run and its first evaluation
        runs/ARM-seedN-WEIGHTS_ID/test-ID/  a further evaluation of the same weights
        runs/ARM-seedN-WEIGHTS_ID/budget-N/ an extension of the run by ``ioi fit``
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{path} is a file. Give a directory for the results.")

    # Every release uses this default file name, so that their commands exclude each other.
    def get_lock(self, name: str = "folder", timeout: float = -1) -> FileLock:
        """Return the inter-process lock ``name``. ``timeout`` is in seconds, and -1 waits indefinitely."""
        return FileLock(self.path / f".{name}.lock", timeout=timeout)

    def find_training_runs(self) -> dict[str, RunDirectory]:
        """Return the run directories that hold weights, or will after training, by weights id."""
        runs = self._glob_runs(f"runs/*/{EXTENSION_PREFIX}*") + self._glob_runs("runs/*")
        return {run.record.weights: run for run in runs if run.record and run.record.weights}

    def find_runs(self) -> dict[str, RunDirectory]:
        """Return the directory of every evaluation, by run id."""
        patterns = (f"runs/*/{EXTENSION_PREFIX}*/test-*", f"runs/*/{EXTENSION_PREFIX}*", "runs/*/test-*", "runs/*")
        runs = [run for pattern in patterns for run in self._glob_runs(pattern)]
        return {run.record.id: run for run in runs if run.record}

    def read_studies(self) -> list[StudyRecord]:
        """Return the study records in order of creation."""
        records = filter(None, map(StudyRecord.read_if_present, self.path.glob("studies/*.json")))
        return sorted(records, key=lambda study: (study.order, study.name))

    def read_split_manifests(self) -> list[SplitManifest]:
        """Return the distinct splits of the runs on recordings, so that later runs keep each episode's split."""
        from ioi_lightning.data.splits.manifest import SplitManifest

        files_by_content = {}
        for run in self.find_training_runs().values():
            file = run.path / SPLIT_FILE
            if run.record and run.record.config["data"]["path"] and file.exists():
                files_by_content[file.read_bytes()] = file
        return [SplitManifest.read(file) for file in files_by_content.values()]

    def register_study(self, grid: Grid, planned_cells: Sequence[PlannedCell]) -> None:
        """Create a directory for each new run, and add ``planned_cells`` to the study's record."""
        with self.get_lock():
            self._create_run_directories(planned_cells)
            # The inputs are part of the file name, so editing data or a backbone in place starts a new table.
            dataset_ids, backbone_ids = _compute_input_ids(planned_cells)
            digest = cache.compute_digest(grid.key, dataset_ids, backbone_ids)
            file = self.path / "studies" / f"{slugify(grid.name)}-{digest[:8]}.json"
            previous = StudyRecord.read(file) if file.exists() else None
            previous_cells = _drop_removed_cells(previous, grid) if previous else []
            overrides = grid.overrides
            # Reports print these settings, and a logger's arguments can contain credentials.
            changes = {key: value for key, value in overrides.changes.items() if key != "trainer.loggers"}
            source_directory = os.path.relpath(grid.directory.resolve(), self.path.resolve())
            self._update_moved_sources(grid.name, source_directory)
            record = StudyRecord(
                name=grid.name,
                title=grid.study.title,
                baseline=grid.baseline,
                order=previous.order if previous else len(self.read_studies()),
                changes=changes | ({"preset": overrides.preset} if overrides.preset else {}),
                tuned=overrides.tuned is not None,
                tuned_settings=(previous.tuned_settings if previous else {}) | grid.tuned_settings,
                notes=tuple(grid.notes),
                cells=_merge_cells(previous_cells, [planned.cell for planned in planned_cells]),
                sequence_number=self._get_sequence_number(grid.name, previous),
                source_directory=source_directory,
                grid_key=grid.key,
                input_ids=(*dataset_ids, *backbone_ids),
                file_settings=_get_file_settings(grid),
                file_arms=tuple(arm.name for arm in grid.study.arms),
                file_seeds=grid.study.seeds,
                file_budgets=grid.study.budgets,
            )
            record.write(file)

    def _glob_runs(self, pattern: str) -> list[RunDirectory]:
        return [RunDirectory(file.parent) for file in sorted(self.path.glob(f"{pattern}/{RUN_FILE}"))]

    def _get_sequence_number(self, name: str, previous: StudyRecord | None) -> int:
        """Return a number above those of the other records of ``name``. Repeating a command does not change it."""
        latest = max((study.sequence_number for study in self.read_studies() if study.name == name), default=0)
        is_latest = previous is not None and previous.sequence_number == latest > 0
        return latest if is_latest else latest + 1

    def _update_moved_sources(self, name: str, source_directory: str) -> None:
        """Assign ``source_directory`` to the records of ``name`` whose study file is not at the recorded path."""
        for file in self.path.glob("studies/*.json"):
            study = StudyRecord.read_if_present(file)
            if study is None or study.name != name or study.source_directory in (None, source_directory):
                continue
            if not any((self.path / study.source_directory).glob(f"{glob.escape(name)}.y*ml")):
                study.replace(source_directory=source_directory).write(file)

    def _create_run_directories(self, planned_cells: Sequence[PlannedCell]) -> None:
        runs = self.find_runs()
        training_runs = self.find_training_runs()
        points_by_weights_id = defaultdict(list)
        for planned in planned_cells:
            points_by_weights_id[planned.plan.weights_id].append(planned.axes)
        for arm, _, seed, plan in planned_cells:
            if plan.id in runs:
                run = runs[plan.id]
            elif plan.weights_id in training_runs:
                run = RunDirectory(training_runs[plan.weights_id].path / f"test-{plan.id}")
            else:
                label = format_label(arm, find_constant_axes(points_by_weights_id[plan.weights_id]))
                name = slugify(label.replace(" ", "-"))
                suffix = "" if plan.is_reference else f"-seed{seed}"
                run = RunDirectory(self.path / "runs" / f"{name}{suffix}-{plan.weights_id}")
                training_runs[plan.weights_id] = run
            run.initialize(plan, arm)
            runs[plan.id] = run


def _compute_input_ids(planned_cells: Sequence[PlannedCell]) -> tuple[list[str], list[str]]:
    """Return the sorted content digests of the datasets, and the sorted ids of the pretrained backbones."""
    plans = [planned.plan for planned in planned_cells]
    sources = {id(plan.clip_index.source): plan.clip_index.source for plan in plans}
    dataset_ids = set()
    for source in sources.values():
        dataset_ids.add(cache.compute_digest(sorted(digests.content for digests in source.digests)))
    backbone_ids = {plan.backbone_id for plan in plans if plan.pretrained}
    return sorted(dataset_ids), sorted(backbone_ids)


def _get_file_settings(grid: Grid) -> Overrides:
    """Return the settings of the study file that can change a result. Paths are as the file gives them."""
    study = grid.study
    settings: Overrides = {"preset": study.preset}
    settings |= flatten_config(study.set, grid.location)
    settings |= flatten_config(study.axes, grid.location)
    if study.equal:
        settings["equal"] = list(study.equal)
    return {
        key: value
        for key, value in settings.items()
        if not setting_categories.matches_key(key, setting_categories.RESULT_INVARIANT_KEYS)
    }


def _drop_removed_cells(previous: StudyRecord, grid: Grid) -> list[Cell]:
    """Return the cells of ``previous`` without the arms, seeds and budgets that the study file no longer has."""
    removed_arms = set(previous.file_arms) - {arm.name for arm in grid.study.arms}
    removed_seeds = set(previous.file_seeds) - set(grid.study.seeds)
    removed_budgets = set(previous.file_budgets) - set(grid.study.budgets)
    return [
        cell
        for cell in previous.cells
        if not (cell.arm in removed_arms or cell.seed in removed_seeds or cell.axes.get(BUDGET_AXIS) in removed_budgets)
    ]


def _merge_cells(previous_cells: Sequence[Cell], new_cells: Sequence[Cell]) -> list[Cell]:
    """Return the union of both lists, without the previous seeds and budgets of edited arms, which do not compare."""

    def get_ids_by_scope(cell: Cell) -> dict[object, str]:
        other_axes = {key: value for key, value in cell.axes.items() if key != BUDGET_AXIS}
        return {("variant", cell.arm, str(cell.axes)): cell.variant, ("series", cell.arm, str(other_axes)): cell.series}

    new_ids = defaultdict(set)
    for cell in new_cells:
        for scope, cell_id in get_ids_by_scope(cell).items():
            new_ids[scope].add(cell_id)

    def is_current(cell: Cell) -> bool:
        return all(cell_id in new_ids.get(scope, [cell_id]) for scope, cell_id in get_ids_by_scope(cell).items())

    cells = [*filter(is_current, previous_cells), *new_cells]
    return list({cell.model_dump_json(): cell for cell in cells}.values())
