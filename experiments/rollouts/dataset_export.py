"""Exports generated episodes as a LeRobot dataset (``--lerobot``)."""

import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from ioi_lightning.errors import InputError
from ioi_lightning.runtime.notes import emit_note

if TYPE_CHECKING:
    from ioi_lightning.models.world_model import WorldModel
    from ioi_lightning.recordings.lerobot_writer import LeRobotWriter
    from ioi_lightning.recordings.provenance import SeenEpisodes


def open_dataset_writer(
    dataset_directory: str | Path | None,
    output_directory: Path,
    model: WorldModel,
    fps: float,
    source_episodes: SeenEpisodes | None = None,
) -> AbstractContextManager[LeRobotWriter | None]:
    """Return a context manager that yields a writer for ``dataset_directory``, or None if that is None.

    Args:
        output_directory: The directory of the command's other results, which must not be inside the dataset.
        source_episodes: The episodes that the rollouts follow. The dataset's provenance lists them together with the
            training episodes of ``model``.
    """
    if dataset_directory is None:
        return nullcontext()
    if output_directory.resolve().is_relative_to(Path(dataset_directory).resolve()):
        raise InputError(f"--out is inside --lerobot {dataset_directory}. Use a separate directory for the dataset.")
    from ioi_lightning.recordings.lerobot_writer import create_lerobot_dataset
    from ioi_lightning.recordings.provenance import SeenEpisodes

    training_episodes = model.split_manifest.get_seen_episodes("train") if model.split_manifest else None
    seen_episodes = SeenEpisodes.merge(filter(None, [training_episodes, source_episodes]))
    integer_fps = max(1, round(fps))
    if not math.isclose(fps, integer_fps, rel_tol=0.01):
        emit_note(
            f"LeRobot stores an integer frame rate, so the dataset states {integer_fps} fps for the true {fps:.3g}."
        )
    return create_lerobot_dataset(
        Path(dataset_directory), model.rig.embodiment.joint_names, model.data.size, integer_fps, seen_episodes
    )
