"""Hypotheses about objects: the last context frame, moved as if it were attached to an end effector's tool point."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from ioi_lightning.render.camera import Camera
from ioi_lightning.robot.embodiment import Embodiment

_TIP_FRACTION = 0.15
"""The tool point is the center of this fraction of the end effector's length, at its far end."""
_MARKER_RADIUS = 0.25
"""The standard deviation of a tool point's marker, as a fraction of the end effector's length."""
_MATTE_GAIN = 5
"""A matte includes all salient pixels where a marker exceeds the inverse of this."""


class Tool(NamedTuple):
    """The point of an end effector that touches objects."""

    link: int
    position: np.ndarray
    """(3,) in the link's frame."""
    length: float
    """The end effector's extent towards the tool point, in metres."""


def find_tools(embodiment: Embodiment) -> list[Tool]:
    """Return each end effector's tool point: the far end of its meshes, in the direction of its fingers."""
    robot = embodiment.robot
    mesh = robot.mesh
    world_from_link = robot.forward_kinematics(robot.rest_configuration)
    paths = [robot.description.get_joint_path(name) for name in robot.link_names]
    tools = []
    for end_effector in embodiment.hands:
        link = robot.link_names.index(end_effector)
        is_finger_link = np.array([any(joint.parent == end_effector for joint in path) for path in paths])
        is_selected = is_finger_link[mesh.parts] | (mesh.parts == link)
        if not is_selected.any():
            continue
        parts = mesh.parts[is_selected]
        poses = (np.linalg.inv(world_from_link[link]) @ world_from_link)[parts]
        points = np.einsum("nij,nj->ni", poses[:, :3, :3], mesh.vertices[is_selected]) + poses[:, :3, 3]
        finger_points = points[is_finger_link[parts]]
        center = (finger_points if len(finger_points) else points).mean(0)
        distances = points @ center / max(np.linalg.norm(center), 1e-9)
        length = max(float(np.ptp(distances)), 1e-3)
        tip_points = points[distances >= distances.max() - _TIP_FRACTION * length]
        tools.append(Tool(link, (tip_points.min(0) + tip_points.max(0)) / 2, length))
    return tools


class ToolImages(NamedTuple):
    """The hypotheses for N target frames. Masks are from 0 to 1, and a marker is a Gaussian around a tool point."""

    held: np.ndarray
    """(N, H, W, 3) the frame, moved with the nearest tool. It is right for an object that is already held."""
    touched: np.ndarray
    """(N, H, W, 3) the same, but moved only since the contact: the pose at which the tool was over the most salient
    part of the frame. It is right for an object that is grasped or pushed there."""
    masks: np.ndarray
    """(N, 6, H, W) the salient pixels near the tool in ``held``, in ``touched`` and where they came from, then the
    tool's markers in the target frame and at the contact, and the contact's height."""


def compute_tool_images(
    tools: Sequence[Tool],
    world_from_link: np.ndarray,
    camera: Camera,
    frame: np.ndarray,
    saliency: np.ndarray,
    target_indices: np.ndarray,
) -> ToolImages:
    """Move ``frame`` (H, W, 3) uint8, which shows the first of T consecutive poses, to those at ``target_indices``.

    Args:
        world_from_link: (T, links, 4, 4).
        camera: A batch of T cameras.
        saliency: (H, W) from 0 to 1: how much each pixel differs from both the robot and its surroundings.
    """
    moved_frames = np.tile(frame, (2, len(target_indices), 1, 1, 1))
    masks = np.zeros((len(target_indices), 6, *camera.size), np.float32)
    for tool in tools:
        poses = world_from_link[:, tool.link]
        positions = poses[:, :3, :3] @ tool.position + poses[:, :3, 3]
        targets = _locate_tool(poses, positions, tool, camera)
        sources = _locate_tool(poses, positions, tool, camera.select(np.zeros(len(poses), int)))
        target_markers = _draw_markers(targets, camera.size)
        source_markers = _draw_markers(sources, camera.size)
        scores = source_markers.reshape(len(poses), -1) @ np.square(saliency).ravel() / sources.radii**2
        for output_index, index in enumerate(target_indices):
            contact_index = int(scores[: index + 1].argmax())
            is_nearest = (target_markers[index] >= masks[output_index, 3]).view(np.uint8)
            mattes = [saliency * np.minimum(_MATTE_GAIN * source_markers[start], 1) for start in (0, contact_index)]
            layers = []
            for start, matte, moved_frame in zip((0, contact_index), mattes, moved_frames[:, output_index]):
                matrix = _compute_similarity(sources, start, targets, index)
                cv2.copyTo(_warp_image(frame, matrix), is_nearest, moved_frame)
                layers.append(_warp_image(matte, matrix))
            markers = target_markers[index], source_markers[contact_index]
            contact_height = min(max(float(positions[contact_index, 2]) / (2 * tool.length), 0), 1)
            layers += [np.maximum(*mattes), *markers, contact_height * np.maximum(*markers)]
            np.maximum(masks[output_index], layers, out=masks[output_index])
    return ToolImages(moved_frames[0], moved_frames[1], masks)


class _ToolTrack(NamedTuple):
    """A tool in T images."""

    pixels: np.ndarray
    """(T, 2) x and y."""
    radii: np.ndarray
    """(T,) its marker's standard deviation, in pixels."""
    rotations: np.ndarray
    """(T, 3, 3) from the link's axes to the camera's."""


def _locate_tool(poses: np.ndarray, positions: np.ndarray, tool: Tool, camera: Camera) -> _ToolTrack:
    depths = np.maximum(camera.transform_points(positions[:, None])[:, 0, 2], camera.near)
    radii = _MARKER_RADIUS * tool.length * camera.focal_length[:, 0] / depths
    return _ToolTrack(camera.project(positions[:, None])[:, 0], radii, camera.rotation @ poses[:, :3, :3])


def _draw_markers(track: _ToolTrack, size: tuple[int, int]) -> np.ndarray:
    """Return the tool's marker (T, H, W) in each image."""
    profiles = []
    for length, centers in zip(size[::-1], track.pixels.T):
        distances = (np.arange(length) + 0.5 - centers[:, None]) / track.radii[:, None]
        profiles.append(np.exp(-0.5 * np.minimum(distances**2, 80), dtype=np.float32))  # never denormal
    return profiles[1][:, :, None] * profiles[0][:, None]


def _compute_similarity(sources: _ToolTrack, start: int, targets: _ToolTrack, index: int) -> np.ndarray:
    """Return the (2, 3) similarity that takes the tool from ``targets[index]`` back to ``sources[start]``."""
    rotation = sources.rotations[start] @ targets.rotations[index].T
    angle = np.arctan2(rotation[1, 0] - rotation[0, 1], rotation[0, 0] + rotation[1, 1])
    scale = sources.radii[start] / targets.radii[index]
    linear = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    offset = sources.pixels[start] - 0.5 - linear @ (targets.pixels[index] - 0.5)
    return np.column_stack([linear, offset])


def _warp_image(image: np.ndarray, source_from_target: np.ndarray) -> np.ndarray:
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, source_from_target, image.shape[1::-1], None, flags, cv2.BORDER_REPLICATE)
