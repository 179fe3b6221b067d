"""The input of a rollout, and its readers for episodes, images and action files."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioi_lightning.data.held_out import HeldOutEpisodes
from ioi_lightning.data.splits.manifest import Segment
from ioi_lightning.env.initial_state import InitialState
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.media.crop_resize import CropResize
from ioi_lightning.media.image_sequence import read_image
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.recordings.actions import ActionConverter, check_joint_limits, find_signal
from ioi_lightning.recordings.formats.folder import read_signals
from ioi_lightning.recordings.mapping import load_actions
from ioi_lightning.render.camera import Calibration
from ioi_lightning.robot.embodiment import Embodiment


class Trajectory(NamedTuple):
    """An initial state, the joint values of the T frames after it, and their ground truth if it is available."""

    name: str
    initial_state: InitialState
    joints: np.ndarray
    """(T, J) absolute joint values."""
    calibration: Calibration | None = None
    frames: Iterator[np.ndarray] | None = None
    """T ground-truth frames (H, W, 3), decoded lazily."""
    labels: np.ndarray | None = None
    """(T, H, W) segmentation labels."""
    is_scored: bool = False
    """True for a held-out episode with its own actions."""


def load_episode_trajectory(
    model: WorldModel, episodes: HeldOutEpisodes, segment: Segment, offset: int, max_frames: int | None
) -> Trajectory:
    """Read an episode's actions and frames.

    Args:
        offset: The index of the first history frame within ``segment``.
        max_frames: The maximum number of frames after the history. None reads to the end of ``segment``.
    """
    history_length = model.data.history
    episode = episodes.source.episodes[segment.episode]
    if segment.stop - segment.start - offset <= history_length:
        raise InputError(f"Episode {episode.id} has no frames to predict with --start {offset}. Lower --start.")
    frame_limit = history_length + max_frames if max_frames else None
    data = episodes.read_segment(segment._replace(start=segment.start + offset), frame_limit)
    frames = iter(data.frames)
    history = data.slice_frames(0, history_length)
    future = data.slice_frames(history_length, len(data.joints))
    initial_state = InitialState(
        frames=np.stack(list(islice(frames, history_length))),
        joints=history.joints,
        calibration=history.calibration,
        seed=episodes.source.digests[segment.episode].seed,
        task=episode.task,
        instruction=episode.instruction,
    )
    is_scored = not episodes.is_training_data(segment)
    return Trajectory(episode.id, initial_state, future.joints, future.calibration, frames, future.labels, is_scored)


def load_image_state(model: WorldModel, path: Path, joint_values: Sequence[float], instruction: str) -> InitialState:
    """Build an initial state from one image, assuming that the robot is at rest at ``joint_values``.

    An image of another size is cropped and resized like the training videos.
    """
    data = model.data
    embodiment = model.rig.embodiment
    if model.controls.calibrated:
        raise InputError("This model needs a camera calibration, which --image does not have. Start from an episode.")
    if len(joint_values) != len(embodiment.joint_names) or not np.isfinite(joint_values).all():
        raise InputError(f"--state must have one finite value for each of {format_list(embodiment.joint_names, 64)}.")
    joints = np.tile(np.array(joint_values, float), (data.history, 1))
    check_joint_limits(embodiment.robot, embodiment.joint_names, joints, "--state")
    frame = read_image(path)
    if frame.shape[:2] != data.size:
        frame = CropResize(data.size, data.crop).transform_frame(frame)
    return InitialState(frame[None].repeat(data.history, 0), joints, instruction=instruction)


def read_actions(embodiment: Embodiment, path: Path, initial_joints: np.ndarray, mapping: str | None) -> np.ndarray:
    """Read a CSV or NPZ file with one action per new frame, and return absolute joint values (T, J).

    Args:
        initial_joints: (J,) values from which deltas are integrated. Joints that ``mapping`` omits keep these values.
        mapping: Describes the file's columns. Without it, each joint needs a column of its name.
    """
    signals = read_signals(path)
    joint_names = embodiment.joint_names
    initial_values = dict(zip(joint_names, initial_joints))
    if not mapping and (missing_joints := [name for name in joint_names if not find_signal(signals, name)]):
        raise InputError(
            f"{path} has no column for {format_list(missing_joints)}. Name a column after each joint, or pass a "
            "--mapping that describes the columns."
        )
    converter = ActionConverter(embodiment.robot, load_actions(mapping, joint_names), embodiment.held_joints)
    mapped_joints = converter.embodiment.joint_names
    if unknown_joints := [name for name in mapped_joints if name not in initial_values]:
        raise InputError(f"{mapping} maps {format_list(unknown_joints)}, which the model does not use. Remove them.")
    values = initial_values | dict(zip(mapped_joints, converter(signals, path, initial_values).T))
    return np.stack(np.broadcast_arrays(*(values[name] for name in joint_names)), 1)
