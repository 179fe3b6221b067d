"""Runs the rollouts of a request, and writes their videos, their errors and optionally a dataset."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from experiments.reporting.filenames import slugify
from experiments.reporting.results_directory import claim_results_directory
from experiments.reporting.tables import Table
from experiments.rollouts.dataset_export import open_dataset_writer
from experiments.rollouts.drift_report import ERRORS_FILE, PLOT_FILE, write_drift_report
from experiments.rollouts.generation import generate_chunks
from experiments.rollouts.request import RolloutRequest
from experiments.rollouts.trajectories import Trajectory
from experiments.rollouts.trajectory_loader import TrajectoryLoader
from ioi_lightning.env.loading import compute_model_digest
from ioi_lightning.errors import InputError
from ioi_lightning.media.video import open_mp4_writer
from ioi_lightning.media.visualization import tile_side_by_side
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.runtime import progress
from ioi_lightning.storage import cache
from ioi_lightning.storage.records import Record

if TYPE_CHECKING:
    from ioi_lightning.recordings.lerobot_writer import LeRobotWriter

_RECORD_FILE = "rollout.json"
_TILE_SIZE = 192
_FALLBACK_FPS = 8
"""The videos' frame rate if that of the data is unknown."""


class RolloutRecord(Record):
    """The schema of ``rollout.json``."""

    checkpoint: str
    sample_steps: int
    videos: tuple[str, ...]
    request: str = ""
    """A digest of the model, the request and its input files."""
    notes: tuple[str, ...] = ()


class RolloutResult(NamedTuple):
    """The files that ``run_rollouts`` wrote, and the table of errors, which is None if no rollout was scored."""

    directory: Path
    filenames: list[str]
    error_table: Table | None


def run_rollouts(
    model: WorldModel,
    request: RolloutRequest,
    output_directory: str | Path | None = None,
    dataset_directory: str | Path | None = None,
) -> RolloutResult:
    """Generate the rollouts that ``request`` describes, and write a video of each.

    Args:
        output_directory: The default is ``runs/rollout``, with a numeric suffix if that holds other results.
        dataset_directory: A new directory in which to write the rollouts as a LeRobot dataset.
    """
    loader = TrajectoryLoader(model, request, exports_dataset=dataset_directory is not None)
    fps = loader.get_frame_rate()
    if dataset_directory and fps is None:
        raise InputError(f"The frame rate of {model.data.name} is unknown, and --lerobot requires it. Pass --fps.")
    fps = fps or _FALLBACK_FPS
    request_digest = cache.compute_digest(compute_model_digest(model), loader.digest)

    def can_overwrite(directory: Path) -> bool:
        existing_record = RolloutRecord.read_if_present(directory / _RECORD_FILE)
        return existing_record is not None and existing_record.request == request_digest

    outputs = claim_results_directory(output_directory, "runs/rollout", can_overwrite)
    record = RolloutRecord(
        checkpoint=model.components.checkpoint_path,
        sample_steps=model.settings.sample_steps,
        videos=(),
        request=request_digest,
        notes=model.rig.notes,
    )
    rows: list[dict[str, Any]] = []
    source_episodes = loader.get_source_episodes() if dataset_directory else None
    with open_dataset_writer(dataset_directory, outputs.directory, model, fps, source_episodes) as dataset_writer:
        for index, trajectory in enumerate(loader):
            filename = f"{index}-{slugify(trajectory.name)}.mp4"
            record = record.replace(videos=(*record.videos, filename))
            outputs.write(_RECORD_FILE, record.to_json())
            chunk_count = math.ceil(len(trajectory.joints) / model.data.future)
            with outputs.atomic_write(filename) as temp_path:
                rows_by_chunk = _write_rollout(model, trajectory, temp_path, dataset_writer, fps)
                for chunk_index, chunk_rows in enumerate(rows_by_chunk):
                    rows += chunk_rows
                    progress.report_progress("chunks", index * chunk_count + chunk_index, len(loader) * chunk_count)
    if not rows:
        return RolloutResult(outputs.directory, list(record.videos), None)
    error_table = write_drift_report(outputs, rows)._replace(notes=record.notes)
    return RolloutResult(outputs.directory, [*record.videos, ERRORS_FILE, PLOT_FILE], error_table)


def _write_rollout(
    model: WorldModel, trajectory: Trajectory, video_path: Path, dataset_writer: LeRobotWriter | None, fps: float
) -> Iterator[list[dict[str, Any]]]:
    """Stream one rollout to ``video_path`` and to ``dataset_writer``, and yield each chunk's rows of ``errors.csv``."""
    initial_state = trajectory.initial_state
    with ExitStack() as stack:
        write_frame = stack.enter_context(open_mp4_writer(video_path, fps))
        export_frames = None
        if dataset_writer:
            joints = np.concatenate([initial_state.joints, trajectory.joints])
            export_frames = stack.enter_context(dataset_writer.record_episode(initial_state.instruction, joints))
        for chunk_index, chunk in enumerate(generate_chunks(model, trajectory)):
            for frame in tile_side_by_side({name: [video] for name, video in chunk.videos.items()}, _TILE_SIZE):
                write_frame(frame)
            if export_frames:
                export_frames(chunk.videos["prediction"])
            yield [
                {"episode": trajectory.name, "chunk": chunk_index, "prediction": method, **scores}
                for method, scores in chunk.scores.items()
            ]
