"""Draws a contact sheet of recorded frames beside renders of the robot, for checking a mapping visually."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from ioi_lightning.controls.rig import Rig
from ioi_lightning.errors import InputError
from ioi_lightning.media.visualization import tile_side_by_side
from ioi_lightning.recordings.episode import Recording
from ioi_lightning.recordings.source import Source
from ioi_lightning.render.camera import ORTHOGRAPHIC_VIEWS
from ioi_lightning.render.renderer import Renderer

_FRAME_HEIGHT = 192
_ROW_COUNT = 5
_OVERLAY_TINT = np.array([0.2, 1.0, 0.3])


def get_sheet_frame_size(recording: Recording, camera: str) -> tuple[int, int]:
    """Return a size with the aspect ratio of the camera's first decodable video, or a square if there is none."""
    for episode in recording.episodes:
        if camera in episode.cameras and episode.length:
            with suppress(InputError):
                (frame,) = episode.cameras[camera].read(range(1))
                return _FRAME_HEIGHT, round(_FRAME_HEIGHT * frame.shape[1] / frame.shape[0])
    return _FRAME_HEIGHT, _FRAME_HEIGHT


def _find_common_episode(cameras: Mapping[str, Source]) -> dict[str, int]:
    """Return each source's index of the first episode that all of them have, or 0 if they have none in common."""
    indices = {}
    for name, source in cameras.items():
        indices[name] = {episode.id: index for index, episode in enumerate(source.episodes)}
    for episode_id in next(iter(indices.values())):
        if all(episode_id in by_id for by_id in indices.values()):
            return {name: by_id[episode_id] for name, by_id in indices.items()}
    return dict.fromkeys(cameras, 0)


def draw_contact_sheet(cameras: Mapping[str, Source]) -> Image.Image:
    """Draw evenly spaced frames of one episode, one per row.

    The columns are each camera's video, an overlay of the robot if it is calibrated, and the orthographic views.

    Args:
        cameras: A single-camera source for each camera name.
    """
    renderer = Renderer()
    episode_indices = _find_common_episode(cameras)
    first_camera, first_source = next(iter(cameras.items()))
    joints = first_source.read_joints(episode_indices[first_camera])
    rig = Rig.from_joints(first_source.embodiment, joints, first_source.workspace)
    columns = {}
    for name, source in cameras.items():
        episode_id = source.episodes[episode_indices[name]].id
        episode = source.read_episode(episode_indices[name])
        frame_indices = _sample_frame_indices(len(episode.joints))
        frames = np.stack([frame for index, frame in enumerate(episode.frames) if index in frame_indices])
        columns[f"{name}\n{episode_id}, frames {', '.join(map(str, frame_indices))}"] = frames
        if episode.calibration:
            calibration = episode.calibration.rows(frame_indices)
            render = rig.perspective(episode.joints[frame_indices], calibration, frames.shape[1:3], renderer)
            tinted = 0.5 * frames + 0.5 * _OVERLAY_TINT * (100 + 0.6 * render.rgb)
            is_robot = render.parts[..., None] >= 0
            columns[f"{name}\nrobot overlay from the calibration"] = np.where(is_robot, tinted, frames).astype(np.uint8)
    sampled_joints = joints[_sample_frame_indices(len(joints))]
    for view in ORTHOGRAPHIC_VIEWS:
        columns[view] = rig.view(view, sampled_joints, (_FRAME_HEIGHT, _FRAME_HEIGHT), renderer)
    single_frame_videos = {label: list(images[:, None]) for label, images in columns.items()}
    return Image.fromarray(tile_side_by_side(single_frame_videos, 1)[0])


def _sample_frame_indices(frame_count: int) -> np.ndarray:
    return np.unique(np.linspace(0, frame_count - 1, _ROW_COUNT).astype(int))


def stack_sheets(sheets: Sequence[Image.Image]) -> Image.Image:
    """Stack ``sheets`` vertically, left-aligned on a white background."""
    width = max(sheet.width for sheet in sheets)
    height = sum(sheet.height for sheet in sheets)
    stacked = Image.new("RGB", (width, height), "white")
    top = 0
    for sheet in sheets:
        stacked.paste(sheet, (0, top))
        top += sheet.height
    return stacked
