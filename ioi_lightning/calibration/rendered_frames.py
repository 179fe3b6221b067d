"""Pairs recorded frames with renders of the robot under a calibrated mapping."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from ioi_lightning.calibration.episodes import SourceEpisode
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.camera_calibrations import resize_camera
from ioi_lightning.recordings.mapping import Mapping
from ioi_lightning.render.camera import Camera
from ioi_lightning.render.renderer import Renderer

FPS = 10
_WIDTH = 480


class EpisodeView(NamedTuple):
    """One camera of one episode."""

    camera: str
    source: SourceEpisode


class RenderedFrame(NamedTuple):
    """A recorded frame and the corresponding render."""

    recorded: np.ndarray
    """(H, W, 3) uint8."""
    rendered: np.ndarray
    """(H, W, 3) uint8."""
    links: np.ndarray
    """(H, W) index of the link that is rendered at each pixel, or -1."""


def render_frames(
    mapping: Mapping, converter: ActionConverter, view: EpisodeView, max_count: int
) -> Iterator[RenderedFrame]:
    """Yield up to ``max_count`` evenly spaced frames of ``view``, at about ``FPS`` or less, with their renders."""
    source = view.source
    episode = source.episode
    fixed_camera = mapping.get_fixed_camera(view.camera, episode.id, source.recording_path)
    assert fixed_camera is not None
    camera_from_world = np.array([*fixed_camera.camera_from_world[:3], (0, 0, 0, 1)])
    stride = max(math.ceil(episode.length / max_count), round((episode.fps or FPS) / FPS))
    frame_indices = range(0, episode.length, stride)
    poses = converter.embodiment.forward_kinematics(source.read_joints(converter)[frame_indices])
    for pose, frame in zip(poses, source.read_frames(view.camera, frame_indices)):
        height = max(round(frame.shape[0] * _WIDTH / frame.shape[1]), 1)
        intrinsics = resize_camera(fixed_camera, frame.shape[:2]).intrinsics
        camera = Camera.from_parameters(intrinsics, camera_from_world, frame.shape[:2])
        output = Renderer(samples=1)(converter.robot.mesh, pose[None], camera.resize((height, _WIDTH)))
        resized = np.array(Image.fromarray(frame).resize((_WIDTH, height), Image.Resampling.BICUBIC))
        yield RenderedFrame(resized, output.rgb[0], output.parts[0])
