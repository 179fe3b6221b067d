"""Edge-based model fitting: samples the robot's silhouette contour, and searches for image edges along its normals."""

from typing import NamedTuple

import cv2
import numpy as np

from ioi_lightning.calibration.body import Body, PosedBody
from ioi_lightning.calibration.bundle_adjustment import NormalEquations
from ioi_lightning.calibration.evidence import Observations
from ioi_lightning.calibration.parameters import Estimate
from ioi_lightning.render.camera import Camera
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.native import rasterize

CHANCE_INLIER_RATIO = 0.25
"""The ``EdgeAgreement.inlier_ratio`` of a contour that is unrelated to the image."""
_POINTS_PER_KEYFRAME = 150
_HALF_CONFIDENCE_STRENGTH = 8.0
_POINT_WEIGHT = 0.1
"""Errors of neighbouring contour points are correlated, so each counts as this fraction of a measurement."""


class EdgeAgreement(NamedTuple):
    """How well a contour coincides with image edges."""

    inlier_ratio: float
    """The weighted fraction of contour points that lie on the strongest nearby edge."""
    inlier_length: float
    """The length of contour on edges in excess of chance, in pixels per keyframe."""


class Contour:
    """N points of the robot's silhouette in the keyframes. They are fixed to links, and valid near ``estimate``."""

    def __init__(self, body: Body, observations: Observations, estimate: Estimate) -> None:
        self._body = body
        self._observations = observations
        posed = self._pose_body(estimate)
        self.tolerance = float(np.clip(posed.compute_apparent_size(estimate) / 150, 1.75, 6))
        """The expected error of a correct contour, in pixels, because a real robot differs from its URDF."""

        camera = _build_undistorted_camera(estimate)
        camera_from_link = camera.transform_poses(posed.poses)
        face_images = rasterize(body.mesh, camera_from_link, camera.broadcast(len(posed.poses)))
        boundaries = [_sample_boundary(face_image) for face_image in face_images]
        keyframe_indices = np.repeat(np.arange(len(boundaries)), [len(boundary.pixels) for boundary in boundaries])
        pixels, normals, faces, lengths = (np.concatenate(field) for field in zip(*boundaries))
        links = body.mesh.face_parts[faces].astype(int)
        points = _intersect_faces(body.mesh, faces, camera_from_link[keyframe_indices, links], camera.normalize(pixels))

        pixels = estimate.project(posed.transform_points(keyframe_indices, links, points))
        is_inside = ((pixels > 2) & (pixels < np.array(observations.size[::-1]) - 2)).all(1)
        self.links = links[is_inside]
        """(N,) the link of each point."""
        self.keyframe_indices = keyframe_indices[is_inside]
        self._points = points[is_inside]
        self._normals = normals[is_inside]
        self._lengths = lengths[is_inside]

    def __len__(self) -> int:
        return len(self.links)

    def compute_world_points(self, estimate: Estimate) -> np.ndarray:
        """Return the (N, 3) world positions of the points under ``estimate``."""
        return self._pose_body(estimate).transform_points(self.keyframe_indices, self.links, self._points)

    def compute_agreement(self, estimate: Estimate, link_mask: np.ndarray) -> EdgeAgreement:
        """Measure how well the contour of the links in ``link_mask`` coincides with image edges."""
        weights, is_inlier = self.find_inliers(estimate, link_mask)
        keyframe_count = len(self._observations.keyframes.frames)
        length = (weights * self._lengths) @ (is_inlier - CHANCE_INLIER_RATIO) / keyframe_count
        return EdgeAgreement(float(weights @ is_inlier / (weights.sum() + 10)), max(float(length), 1e-3))

    def compute_agreement_by_frame(self, estimate: Estimate, link_mask: np.ndarray) -> np.ndarray:
        """Return ``EdgeAgreement.inlier_length`` for each keyframe. It may be negative."""
        weights, is_inlier = self.find_inliers(estimate, link_mask)
        lengths = weights * self._lengths * (is_inlier - CHANCE_INLIER_RATIO)
        return np.bincount(self.keyframe_indices, lengths, len(self._observations.keyframes.frames))

    def build_normal_equations(self, estimate: Estimate, search_radius: float) -> NormalEquations:
        """Return the normal equations of the point-to-edge distances, with Cauchy weights.

        Each point's edge is the best within ``search_radius`` pixels, by strength and proximity.
        """
        offsets, strengths = self._measure_edges(estimate, search_radius)
        confidences = _compute_confidence(strengths)
        best = (confidences**3 * np.exp(-2 * (offsets / search_radius) ** 2)).argmax(1)
        # The centroid of the best peak locates the edge with sub-pixel accuracy.
        peak_weights = strengths**3 * (np.abs(offsets - offsets[best, None]) <= max(1.5, search_radius / 6))
        distances = peak_weights @ offsets / (peak_weights.sum(1) + 1e-12)
        scale = search_radius
        if len(self):
            scale = np.clip(2 * np.median(np.abs(distances)), search_radius / 8, search_radius / 3)
        weights = _POINT_WEIGHT * confidences[np.arange(len(self)), best] ** 2 / (scale**2 + distances**2)

        posed = self._pose_body(estimate)
        world_points = posed.transform_points(self.keyframe_indices, self.links, self._points)
        pixel_jacobian = posed.compute_jacobian(estimate, self.keyframe_indices, self.links, world_points)
        jacobian = np.einsum("ni,niu->nu", self._normals, pixel_jacobian)
        return NormalEquations(jacobian.T * weights @ jacobian, -jacobian.T @ (weights * distances))

    def _pose_body(self, estimate: Estimate) -> PosedBody:
        frames = self._observations.keyframes.frames
        return PosedBody.from_frames(self._body, self._observations, frames, estimate.correction)

    def _measure_edges(self, estimate: Estimate, search_radius: float) -> tuple[np.ndarray, np.ndarray]:
        """Return pixel offsets (K,) along the outward normals, and the edge strength (N, K) there in grey levels.

        For a moving link, the strength favours edges at which the image changes from foreground to background.
        """
        spacing = max(search_radius / 12, 0.5)
        half_count = round(search_radius / spacing) + 1
        offsets = spacing * np.arange(-half_count, half_count + 1)
        pixels = estimate.project(self.compute_world_points(estimate))
        coordinates = (pixels[:, None] + offsets[:, None] * self._normals[:, None] - 0.5).astype(np.float32)
        keyframes = self._observations.keyframes
        colours = self._sample_images(keyframes.images, coordinates)
        foreground = np.linalg.norm(colours - self._sample_images(keyframes.backgrounds, coordinates), axis=-1)
        gradient = np.linalg.norm(colours[:, 2:] - colours[:, :-2], axis=-1)
        foreground_drop = np.clip(foreground[:, :-2] - foreground[:, 2:], 0, gradient)
        is_moving = self._body.is_moving_link[self.links, None]
        strengths = np.where(is_moving, 0.85 * foreground_drop + 0.15 * gradient, 0.5 * gradient)
        return offsets[1:-1], strengths / np.sqrt(3)

    def find_inliers(self, estimate: Estimate, link_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's weight, and whether the strongest edge near it coincides with it."""
        offsets, strengths = self._measure_edges(estimate, 4 * self.tolerance)
        weights = _compute_confidence(strengths.max(1)) * link_mask[self.links]
        return weights, np.abs(offsets[strengths.argmax(1)]) < 1.1 * self.tolerance

    def _sample_images(self, images: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
        """Sample each point's keyframe bilinearly at ``coordinates`` (N, K, 2)."""
        colours = np.zeros((*coordinates.shape[:2], 3), np.float32)
        for keyframe in np.unique(self.keyframe_indices):
            mask = self.keyframe_indices == keyframe
            colours[mask] = cv2.remap(
                images[keyframe], coordinates[mask], None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE
            )
        return colours


def _build_undistorted_camera(estimate: Estimate) -> Camera:
    """Return a pinhole camera whose field of view covers the distorted image. The rasterizer has no distortion."""
    camera = estimate.camera
    cx = camera.principal_point[0]
    scale = cx / (cx - estimate.undistort(np.zeros(2))[0])
    return Camera.from_parameters(camera.parameters * (scale, scale, 1, 1), camera.camera_from_world, camera.size)


def _compute_confidence(strengths: np.ndarray) -> np.ndarray:
    """Saturate edge strengths to [0, 1), so that high-contrast links do not dominate."""
    return strengths / (strengths + _HALF_CONFIDENCE_STRENGTH)


def _intersect_faces(mesh: Mesh, faces: np.ndarray, camera_from_link: np.ndarray, normalized: np.ndarray) -> np.ndarray:
    """Back-project ``normalized`` (N, 2) onto ``faces``, and return the points in their links' frames."""
    rotations = camera_from_link[:, :3, :3]
    origins = camera_from_link[:, :3, 3]
    corners = mesh.vertices[mesh.faces[faces]] @ rotations.mT + origins[:, None]
    rays = np.insert(normalized, 2, 1, axis=-1)
    normals = np.einsum("nij,nj->ni", rotations, mesh.normals[faces])
    depths = (normals * corners[:, 0]).sum(1) / ((normals * rays).sum(1) + 1e-12)
    # A grazing ray can meet the plane far from the face.
    depths = np.clip(depths, corners[..., 2].min(1), corners[..., 2].max(1))
    return np.einsum("nji,nj->ni", rotations, rays * depths[:, None] - origins)


class _Boundary(NamedTuple):
    pixels: np.ndarray
    """(N, 2) sub-pixel coordinates."""
    normals: np.ndarray
    """(N, 2) outward unit normals."""
    faces: np.ndarray
    lengths: np.ndarray
    """(N,) the length of boundary that each point represents, in pixels."""


def _sample_boundary(face_image: np.ndarray) -> _Boundary:
    """Sample the boundary of the silhouette in ``face_image`` (H, W)."""
    mask = (face_image >= 0).astype(np.uint8)
    is_boundary = (mask > cv2.erode(mask, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))))[2:-2, 2:-2]
    stride = 1 + np.count_nonzero(is_boundary) // _POINTS_PER_KEYFRAME
    rows, columns = (indices[::stride] + 2 for indices in np.nonzero(is_boundary))
    blurred = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 1.0)
    normal_x = blurred[rows, columns - 1] - blurred[rows, columns + 1]
    normal_y = blurred[rows - 1, columns] - blurred[rows + 1, columns]
    magnitudes = np.hypot(normal_x, normal_y) / 2
    has_normal = magnitudes > 0.2  # false on thin structures and narrow gaps
    normals = np.column_stack([normal_x, normal_y])[has_normal] / (2 * magnitudes[has_normal, None])
    # The true boundary is the blurred mask's 0.5 level, where its slope is 0.38 per pixel.
    distances = (blurred[rows, columns] - 0.5)[has_normal] / 0.38
    pixels = np.column_stack([columns, rows])[has_normal] + 0.5 + distances[:, None] * normals
    return _Boundary(pixels, normals, face_image[rows, columns][has_normal], np.full(len(pixels), stride))
