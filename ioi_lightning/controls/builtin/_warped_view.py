"""The kinematic warp of one camera's view of one clip."""

from collections.abc import Sequence

import cv2
import numpy as np

from ioi_lightning.render.camera import Camera
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.renderer import Renderer

from ._background import dilate, inpaint, reproject_scene, select_plate
from ._robot_warp import RobotLayer, warp_robot
from ._tool_motion import Tool, compute_tool_images

HEAD_IMAGE_COUNT = 9
HEAD_MASK_COUNT = 3
_MIN_MOTION_PIXELS = 0.3
"""A robot pixel that moves less keeps the context frame's colour."""
_SALIENT_DISTANCE = 128
"""The RGB distance, out of 255 per channel, at which a pixel's saliency is 1."""
_MAX_MEDIAN_WINDOW = 63
_ONES = np.ones(3, np.float32)
_SURROUNDINGS_FRACTION = 1 / 20
"""The width, as a fraction of the frame's, of the robot's surroundings: cables, held objects and calibration errors."""


class WarpedView:
    """Warps the K frames ``history`` (K, H, W, 3) uint8 to the N poses at ``frame_indices``.

    Args:
        world_from_link: (T, links, 4, 4) the poses of the whole clip, starting with those of ``history``.
        camera: A batch of T cameras.
        plates: (plates, H, W, 3) candidates for the scene behind the robot.
    """

    def __init__(
        self,
        mesh: Mesh,
        renderer: Renderer,
        world_from_link: np.ndarray,
        camera: Camera,
        history: np.ndarray,
        plates: np.ndarray,
        frame_indices: np.ndarray,
    ) -> None:
        self._world_from_link = world_from_link
        self._camera = camera
        self._frame = np.ascontiguousarray(history[-1])
        self._last = len(history) - 1
        self._frame_indices = frame_indices
        context_frames = history.astype(np.float32)
        indices = np.concatenate([np.arange(len(history)), frame_indices])
        robot = warp_robot(mesh, world_from_link[indices], camera.select(indices), context_frames, renderer)
        self._initial_robot = RobotLayer(*(field[self._last] for field in robot))
        self._robot = RobotLayer(*(field[len(history) :] for field in robot))
        self._scene, self._known_mask = self._merge_context(context_frames, robot.coverage[: len(history)] > 0)
        self._plate = select_plate(self._scene, self._known_mask, plates)
        self._initial_background = self._fill_scene(self._known_mask)
        self._backgrounds = reproject_scene(self._initial_background, camera, self._last, frame_indices)

    @property
    def prediction(self) -> np.ndarray:
        """(N, H, W, 3) uint8 the warped frames."""
        robot = self._robot
        frames = _composite(robot.colour, robot.coverage, self._backgrounds)
        has_same_coverage = (robot.coverage > 0) & (abs(robot.coverage - self._initial_robot.coverage) < 0.3)
        is_static = has_same_coverage & (robot.flow[..., 2] < _MIN_MOTION_PIXELS)
        for frame, mask in zip(frames, is_static.view(np.uint8)):
            cv2.copyTo(self._frame, mask, frame)
        return frames

    def compute_head_images(self, tools: Sequence[Tool]) -> np.ndarray:
        """Return (N, ``HEAD_IMAGE_COUNT``, H, W, 3) uint8.

        They are the prediction, the scene without the robot's surroundings, the robot's render, the dense warp, the two
        hypotheses of ``ToolImages``, and three images whose channels are masks of the robot and of the tools.
        """
        robot = self._robot
        initial = self._initial_robot
        last = self._last
        radius = max(1, round(_SURROUNDINGS_FRACTION * max(self._camera.size)))
        empty_scene = self._fill_scene(~dilate(~self._known_mask, radius))
        empty_scenes = reproject_scene(empty_scene, self._camera, last, self._frame_indices)
        render = _composite(robot.render, robot.coverage, self._backgrounds)

        median = cv2.medianBlur(_to_uint8(self._initial_background), min(6 * radius + 1, _MAX_MEDIAN_WINDOW))
        expected_frame = _composite(initial.render, initial.coverage, median)
        distances = np.sqrt(np.square(cv2.absdiff(self._frame, expected_frame), dtype=np.float32) @ _ONES)
        saliency = np.minimum(distances / _SALIENT_DISTANCE, 1)
        poses = self._world_from_link[last:]
        camera = self._camera.select(slice(last, None))
        tool_images = compute_tool_images(tools, poses, camera, self._frame, saliency, self._frame_indices - last)

        layers = [robot.coverage, robot.visibility, initial.coverage, *tool_images.masks.swapaxes(0, 1)]
        masks = _to_uint8(255 * np.stack(np.broadcast_arrays(*layers), 1))
        mask_images = np.moveaxis(masks.reshape(len(masks), -1, 3, *self._camera.size), 2, -1)
        images = [
            self.prediction,
            _to_uint8(empty_scenes),
            render,
            self._warp_densely(),
            tool_images.held,
            tool_images.touched,
        ]
        return np.concatenate([np.stack(images, 1), mask_images], 1)

    def _warp_densely(self) -> np.ndarray:
        """Return the last context frame (N, H, W, 3), with the robot's flow extended to the pixels around it.

        It moves what the mesh lacks or misplaces, such as cables and the true outline, and it stays sharp.
        """
        pixels = np.dstack(list(np.indices(self._camera.size, np.float32)[::-1]))
        frames = []
        for premultiplied, coverage in zip(self._robot.flow, self._robot.coverage):
            flow = inpaint(premultiplied / np.maximum(coverage, 1e-3)[..., None], coverage > 0)
            frames.append(
                cv2.remap(self._frame, pixels + flow[..., :2], None, cv2.INTER_CUBIC, None, cv2.BORDER_REPLICATE)
            )
        return np.stack(frames)

    def _merge_context(self, context_frames: np.ndarray, robot_masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the last context frame with the robot's pixels from earlier ones, and the mask of known pixels."""
        scene = context_frames[-1].copy()
        known_mask = ~robot_masks[-1]
        for index in reversed(range(self._last)):
            is_clear = ~dilate(robot_masks[index], 1)
            layers = np.dstack([context_frames[index], is_clear.astype(np.float32)])
            (layers,) = reproject_scene(layers, self._camera, index, np.array([self._last]))
            is_new = (layers[..., 3] > 0.99) & ~known_mask
            scene[is_new] = layers[is_new, :3]
            known_mask |= is_new
        return scene, known_mask

    def _fill_scene(self, known_mask: np.ndarray) -> np.ndarray:
        """Fill the scene outside ``known_mask`` with the plate, matched to the surrounding exposure."""
        return self._plate + inpaint(self._scene - self._plate, known_mask)


def _composite(premultiplied: np.ndarray, coverage: np.ndarray, background: np.ndarray) -> np.ndarray:
    return _to_uint8(premultiplied + (1 - coverage).repeat(3, -1).reshape(premultiplied.shape) * background)


def _to_uint8(images: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(images + 0.5, 0), 255).astype(np.uint8)
