"""The kinematic warp: the last context frame, with the robot's pixels moved by forward kinematics."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ioi_lightning.controls.base import ControlInputs, VideoControl
from ioi_lightning.controls.episode import Episode
from ioi_lightning.controls.rig import Arrays, compute_arrays_digest
from ioi_lightning.render.camera import Calibration
from ioi_lightning.render.mesh import Mesh

from ._background import fit_plate
from ._mesh_clustering import cluster_vertices
from ._robot_warp import fit_face_colours
from ._tool_motion import Tool, find_tools
from ._warped_view import HEAD_IMAGE_COUNT, HEAD_MASK_COUNT, WarpedView

_MAX_PLATES = 8
_FITTED_FRAMES = 192
_MESH_CELL_PIXELS = 0.4
"""The cell size of the grid on which the mesh is simplified, in a frame that shows the whole workspace."""


class Warp(VideoControl):
    """A prediction without training, in which only the robot moves, seen through the calibrated recording camera."""

    name = "warp"
    calibrated = True
    reads_history = True
    is_prediction = True
    head_image_count = HEAD_IMAGE_COUNT
    head_mask_count = HEAD_MASK_COUNT

    def fit(self, examples: Sequence[Episode]) -> Arrays:
        """Return the result of ``fit_appearance``, with a plate for each of the most frequent fixed calibrations."""
        indices_by_camera = defaultdict(list)
        for index, episode in enumerate(examples):
            assert episode.camera is not None
            if not any(np.ptp(matrices, axis=0).any() for matrices in episode.camera):
                indices_by_camera[compute_arrays_digest(episode.camera.rows(slice(1))._asdict())].append(index)
        return self.fit_appearance(examples, sorted(indices_by_camera.values(), key=len, reverse=True)[:_MAX_PLATES])

    def fit_appearance(
        self, examples: Sequence[Episode], groups: Sequence[Sequence[int]], camera: Calibration | None = None
    ) -> Arrays:
        """Return the robot's ``face_colours``, and ``plates`` (groups, H, W, 3): median frames without the robot.

        Args:
            groups: The indices of episodes that share one fixed camera.
            camera: Replaces the episodes' own cameras.
        """
        size = self.data.size
        plates = []
        for indices in groups:
            frames, joints, calibration = _sample_frames(examples, indices, camera)
            parts = self.rig.perspective(joints, calibration, size, self.renderer, self._simplified_mesh).parts
            plates.append(fit_plate(frames, parts >= 0))
        frames, joints, calibration = _sample_frames(examples, range(len(examples)), camera)
        poses = self.rig.embodiment.forward_kinematics(joints)
        cameras = [tile_camera.broadcast(len(joints)) for tile_camera in calibration.cameras(size)]
        return {
            "plates": np.array(plates, np.uint8).reshape(-1, *size, 3),
            "face_colours": fit_face_colours(self._simplified_mesh, poses, cameras, frames, self.renderer),
        }

    def __call__(self, joints: np.ndarray, camera: Calibration, history: np.ndarray) -> np.ndarray:
        future_indices = np.arange(len(history), len(joints))
        tiles = self._warp_tiles(joints, camera, history, future_indices)
        return np.concatenate([history, np.concatenate([tile.prediction for tile in tiles], 2)])

    def compute_head_images(self, inputs: ControlInputs, frame_indices: np.ndarray) -> np.ndarray:
        """Return the images of ``WarpedView.compute_head_images``, for all tiled cameras."""
        assert inputs.camera is not None
        tiles = self._warp_tiles(inputs.joints, inputs.camera, inputs.history, frame_indices)
        return np.concatenate([tile.compute_head_images(self._tools) for tile in tiles], 3)

    @cached_property
    def _simplified_mesh(self) -> Mesh:
        pixel_size = np.ptp(self.rig.workspace, axis=0).max() / max(self.data.size)
        return cluster_vertices(self.rig.mesh, _MESH_CELL_PIXELS * pixel_size)

    @cached_property
    def _mesh(self) -> Mesh:
        return replace(self._simplified_mesh, colours=self.fitted.get("face_colours", self._simplified_mesh.colours))

    @cached_property
    def _tools(self) -> list[Tool]:
        return find_tools(self.rig.embodiment)

    def _warp_tiles(
        self, joints: np.ndarray, calibration: Calibration, history: np.ndarray, frame_indices: np.ndarray
    ) -> list[WarpedView]:
        poses = self.rig.embodiment.forward_kinematics(joints)
        cameras = [camera.broadcast(len(joints)) for camera in calibration.cameras(self.data.size)]
        plates = self.fitted.get("plates", history[:0])
        tiles = zip(cameras, np.split(history, len(cameras), 2), np.split(plates, len(cameras), 2))
        return [WarpedView(self._mesh, self.renderer, poses, *tile, frame_indices) for tile in tiles]


def _sample_frames(
    examples: Sequence[Episode], indices: Sequence[int], camera: Calibration | None
) -> tuple[np.ndarray, np.ndarray, Calibration]:
    """Return ``_FITTED_FRAMES`` random frames, spread over ``examples[indices]``, with their joints and cameras."""
    rng = np.random.default_rng(0)
    samples = []
    for index in np.resize(rng.permutation(indices), _FITTED_FRAMES):
        episode = examples[index]
        row = rng.integers(len(episode.joints), size=1)
        episode_camera = camera or episode.camera
        assert episode_camera is not None
        samples.append((np.array(episode.frames[row]), episode.joints[row], *episode_camera.rows(row)))
    frames, joints, intrinsics, camera_from_world = map(np.concatenate, zip(*samples))
    return frames, joints, Calibration(intrinsics, camera_from_world)
