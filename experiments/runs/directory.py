"""The layout of a run directory: one set of weights and their first scores. Later scores are in subdirectories."""

import shutil
import zipfile
import zlib
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import yaml

from experiments.runs.records import RESCORE_HINT, ClipMetrics, DataSummary, RunRecord, RunResult, ValidationCurve
from ioi_lightning.errors import InputError
from ioi_lightning.storage.atomic import write_text
from ioi_lightning.storage.checkpoints import CHECKPOINT_FILE, STABLE_CHECKPOINT_FILE
from ioi_lightning.storage.exports import BACKBONE_DIRECTORY, EXPORT_DIRECTORY, MODEL_FILE, SPLIT_FILE
from ioi_lightning.storage.manifest import OutputManifest

if TYPE_CHECKING:
    from experiments.config.plan import Plan

RUN_FILE = "run.json"
CONFIG_FILE = "config.yaml"
RESULT_FILE = "result.json"
CLIPS_FILE = "clips.json"
VIDEOS_FILE = "videos.npz"
VALIDATION_FILE = "validation.json"
FAILURE_FILE = "failed.txt"
EXTENSION_PREFIX = "budget-"
"""``ioi fit`` extends a run to N steps in the subdirectory ``budget-N``, which is a run directory too."""
TRAINING_LOCK_FILE = ".training.lock"
_RESERVED_NAMES = (
    RUN_FILE,
    CONFIG_FILE,
    RESULT_FILE,
    CLIPS_FILE,
    VIDEOS_FILE,
    VALIDATION_FILE,
    FAILURE_FILE,
    SPLIT_FILE,
    CHECKPOINT_FILE,
    STABLE_CHECKPOINT_FILE,
    EXPORT_DIRECTORY,
    "truth",
    "prediction",
)


class RunDirectory:
    """Reads and writes the files of one run. Records are cached, so create a new instance to see later changes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.export_directory = path / EXPORT_DIRECTORY
        self.checkpoint_path = path / CHECKPOINT_FILE
        self.stable_checkpoint_path = path / STABLE_CHECKPOINT_FILE
        self.backbone_directory = self.export_directory / BACKBONE_DIRECTORY

    @cached_property
    def record(self) -> RunRecord | None:
        """The content of ``run.json``, or None if the directory is not initialized."""
        return RunRecord.read_if_present(self.path / RUN_FILE)

    @cached_property
    def result(self) -> RunResult:
        """The content of ``result.json``."""
        return RunResult.read(self.path / RESULT_FILE)

    @cached_property
    def clips(self) -> ClipMetrics:
        """The content of ``clips.json``."""
        return ClipMetrics.read(self.path / CLIPS_FILE)

    @cached_property
    def validation_curve(self) -> ValidationCurve | None:
        """The validation curve of the run's weights, or None if they did not train or predate format 3."""
        is_later_evaluation = self.path.name.partition("-")[0] == "test" and not self.is_trained
        return ValidationCurve.read_if_present(
            (self.path.parent if is_later_evaluation else self.path) / VALIDATION_FILE
        )

    @property
    def is_unused(self) -> bool:
        """Whether the directory contains none of the files that a run writes."""
        return not any((self.path / name).exists() for name in _RESERVED_NAMES)

    @property
    def is_trained(self) -> bool:
        """Whether the model has been exported."""
        return (self.export_directory / MODEL_FILE).exists()

    @property
    def status(self) -> Literal["done", "failed", "unfinished"]:
        """``"done"`` if there is a result, or else ``"failed"`` if the last attempt recorded an error."""
        if (self.path / RESULT_FILE).exists():
            return "done"
        return "failed" if (self.path / FAILURE_FILE).exists() else "unfinished"

    def load_videos(self) -> dict[str, np.ndarray]:
        """Return the preview videos (clips, T, H, W, 3) by name: ``truth``, ``prediction``, and each video control."""
        try:
            with np.load(self.path / VIDEOS_FILE, allow_pickle=False) as archive:
                # With NumPy < 2.2, release 0.2.0 stored the argument allow_pickle as an array.
                names = [name for name in archive.files if name != "allow_pickle"]
                return {name: archive[name] for name in ["truth", "prediction", *names]}
        except OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error:
            raise InputError(f"{self.path / VIDEOS_FILE} is missing or damaged. {RESCORE_HINT}") from None

    def delete_weights(self) -> None:
        """Delete the checkpoints and the export, including the copy of the backbone."""
        self.checkpoint_path.unlink(missing_ok=True)
        self.stable_checkpoint_path.unlink(missing_ok=True)
        shutil.rmtree(self.export_directory, ignore_errors=True)

    def initialize(self, plan: Plan, arm: str, run_id: str | None = None, notes: tuple[str, ...] = ()) -> None:
        """Write the run record, the config and the split manifest, unless they exist. See ``write_record``.

        Raises:
            InputError: The directory has no run record, and a run would overwrite one of its files.
        """
        if self.record is None:
            OutputManifest(self.path).check_writable(*_RESERVED_NAMES)
            self.write_record(plan, arm, run_id, notes)
        if not (self.path / CONFIG_FILE).exists():
            write_text(self.path / CONFIG_FILE, yaml.safe_dump(plan.config.to_dict(), sort_keys=False))
        if not (self.path / SPLIT_FILE).exists():
            plan.clip_index.split_manifest.write(self.path / SPLIT_FILE)

    def write_record(self, plan: Plan, arm: str, run_id: str | None = None, notes: tuple[str, ...] = ()) -> None:
        """Write or replace ``run.json``.

        Args:
            arm: The name of the run's table row.
            run_id: Defaults to ``plan.id``.
            notes: Warnings in addition to ``plan.notes``.
        """
        from experiments.config.budgets import compute_stable_id  # imports torch, which reading a run does not need

        self.record = RunRecord(
            id=run_id or plan.id,
            weights=plan.weights_id,
            backbone=plan.backbone_id,
            stable_id=compute_stable_id(plan),
            identity=plan.identity,
            arm=arm,
            variant=plan.variant_id,
            test_set=plan.test_set_id,
            reference=plan.is_reference,
            config=plan.config.to_dict(),
            data_summary=_summarize_data(plan),
            notes=(*plan.notes, *notes),
        )
        self.record.write(self.path / RUN_FILE)


def _summarize_data(plan: Plan) -> DataSummary:
    data = plan.config.data
    clip_index = plan.clip_index
    sources = clip_index.source.sources
    labels = clip_index.source.labels
    # The sources of data.path, or else the simulator, precede those of data.test_path.
    main_source_count = len(data.resolve_recordings(data.path)) or 1
    recorded_sources = sources[main_source_count:] if data.is_simulated else sources
    test_episode_indices = clip_index.get_clips("test").table[:, 0]
    frame_rates = [clip_index.source.episodes[index].fps for index in test_episode_indices]
    return DataSummary(
        recordings=tuple(labels[:main_source_count]),
        test_recordings=tuple(labels[main_source_count:]),
        cameras=tuple(dict.fromkeys(camera for source in recorded_sources for camera in source.cameras)),
        episodes={
            "train": len(clip_index.split_manifest.get_spans("train")),
            "validation": len(clip_index.split_manifest.get_spans("validation")),
            "test": len(clip_index.segments["test"]),
        },
        history=data.history,
        future=data.future,
        size=data.size,
        seconds=data.future / float(np.median(np.array(frame_rates))) if all(frame_rates) else None,
        signals=tuple(dict.fromkeys(name for source in sources for name in source.signal_names)),
        commanded=data.commanded,
        moving_clips=data.moving_clips,
    )
