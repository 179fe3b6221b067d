"""Estimates the scene behind the robot, from the context frames and from plates of the training episodes."""

import warnings

import cv2
import numpy as np

from ioi_lightning.render.camera import Camera

_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)
_MAX_PLANE_DISTANCE = 3.0
"""Metres. Under a moving camera, a ray that does not meet the robot's base plane within this distance ends there."""


def fit_plate(frames: np.ndarray, robot_masks: np.ndarray) -> np.ndarray:
    """Return the per-pixel median (H, W, 3) uint8 of ``frames`` (N, H, W, 3) outside ``robot_masks`` (N, H, W)."""
    robot_masks = np.stack([dilate(mask, 1) for mask in robot_masks])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A pixel may never be visible.
        median = np.nanmedian(np.where(robot_masks[..., None], np.float32("nan"), frames), 0)
    return inpaint(np.nan_to_num(median), ~robot_masks.all(0)).round().astype(np.uint8)


def dilate(mask: np.ndarray, radius: int) -> np.ndarray:
    """Return the boolean ``mask`` (H, W), widened by ``radius`` pixels."""
    return cv2.dilate(mask.astype(np.uint8), _NEIGHBOURHOOD, iterations=radius).astype(bool)


def inpaint(image: np.ndarray, known_mask: np.ndarray) -> np.ndarray:
    """Fill ``image`` (H, W, 3) float32 smoothly outside ``known_mask`` (H, W), by push-pull interpolation."""
    weights = cv2.merge([known_mask.astype(np.float32)] * 3)
    pyramid = [(image * weights, weights)]
    while min(weights.shape[:2]) > 1:
        weights = cv2.pyrDown(weights)
        pyramid.append((cv2.pyrDown(pyramid[-1][0]), weights))
    filled = pyramid[-1][0] / (weights + 1e-6)
    for weighted, weights in reversed(pyramid[:-1]):
        coarse = cv2.resize(filled, weights.shape[1::-1])
        filled = coarse + (weighted - weights * coarse) / np.maximum(weights, 0.5)
    return filled


def select_plate(image: np.ndarray, known_mask: np.ndarray, plates: np.ndarray) -> np.ndarray:
    """Return the one of ``plates`` (N, H, W, 3) that best explains the image's edges, times its regression weight.

    A plate of another scene or camera gets a weight near 0, which leaves plain inpainting.
    """
    edge_mask = cv2.merge([cv2.erode(known_mask.astype(np.float32), _NEIGHBOURHOOD)] * 3)
    image_edges = cv2.Laplacian(image, -1).ravel()
    best_plate = np.zeros_like(image)
    best_explained_energy = 0.0
    for plate in plates.astype(np.float32):
        plate_edges = (cv2.Laplacian(plate, -1) * edge_mask).ravel()
        covariance = float(plate_edges @ image_edges)
        weight = min(covariance / (float(plate_edges @ plate_edges) + 1), 1.0)
        if weight > 0 and weight * covariance > best_explained_energy:
            best_explained_energy = weight * covariance
            best_plate = weight * plate
    return best_plate


def reproject_scene(image: np.ndarray, camera: Camera, source_index: int, target_indices: np.ndarray) -> np.ndarray:
    """Return ``image`` (H, W, C) as other cameras of the batch ``camera`` see it, if the scene is the plane z = 0."""
    matrices = camera.projection_matrix
    if (matrices[target_indices] == matrices[source_index]).all():
        return np.broadcast_to(image, (len(target_indices), *image.shape))
    source = camera.select(source_index)
    return np.stack([_reproject_image(image, source, camera.select(index)) for index in target_indices])


def _reproject_image(image: np.ndarray, source: Camera, target: Camera) -> np.ndarray:
    pixels = np.moveaxis(np.indices(target.size)[::-1], 0, -1) + 0.5
    rays = np.concatenate([target.normalize(pixels), np.ones((*target.size, 1))], -1) @ target.rotation
    position = target.position
    inverse_distances = np.maximum(-rays[..., 2:] / max(position[2], 1e-3), 1 / _MAX_PLANE_DISTANCE)
    coordinates = source.project(position + rays / inverse_distances) - 0.5
    return cv2.remap(image, coordinates.astype(np.float32), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
