"""Flat, two-sided Lambertian shading under a light that is fixed to the camera. Both rasterizers share it."""

from __future__ import annotations

import numpy as np
from numba import njit

AMBIENT = 0.45
LIGHT_DIRECTION = (0.3, 0.5, 0.8124038404635961)
"""The unit direction in which the light travels, in the camera frame."""


@njit(cache=True, nogil=True)
def shade_faces(
    face_indices: np.ndarray,
    normals: np.ndarray,
    colours: np.ndarray,
    face_parts: np.ndarray,
    camera_from_part: np.ndarray,
    background: np.ndarray,
    rgb: np.ndarray,
    parts: np.ndarray,
) -> None:
    """Fill ``rgb`` (T, H, W, 3) and ``parts`` (T, H, W) from ``face_indices`` (T, sH, sW), averaging s x s samples."""
    frame_count, height, width = parts.shape
    samples = face_indices.shape[1] // height
    sample_weight = np.float32(255 / samples**2)
    light = np.empty((camera_from_part.shape[1], 3), np.float32)  # LIGHT_DIRECTION in each part's frame
    background_sample = (background * sample_weight).astype(np.float32)
    background_pixel = np.full(3, 0.5, np.float32)  # sums start at 0.5, so that truncation rounds them
    for _ in range(samples**2):
        background_pixel += background_sample
    background_row = np.empty(3 * width, np.uint8)
    for i in range(len(background_row)):
        background_row[i] = background_pixel[i % 3]
    parts[:] = -1
    for frame in range(frame_count):
        for part in range(len(light)):
            for i in range(3):
                axis = camera_from_part[frame, part, :3, i]
                light[part, i] = (
                    axis[0] * LIGHT_DIRECTION[0] + axis[1] * LIGHT_DIRECTION[1] + axis[2] * LIGHT_DIRECTION[2]
                )
        for row in range(height):
            # Most pixels are background, so each row is cleared to it and only the covered span is shaded.
            output_row = rgb[frame, row].reshape(-1)
            for i in range(len(output_row)):
                output_row[i] = background_row[i]
            first_x = width * samples
            last_x = -1
            for y in range(row * samples, (row + 1) * samples):
                faces = face_indices[frame, y]
                for x in range(len(faces)):
                    first_x = min(first_x, x if faces[x] >= 0 else width * samples)
                    last_x = max(last_x, x if faces[x] >= 0 else -1)
            for column in range(first_x // samples, last_x // samples + 1):
                red = green = blue = np.float32(0.5)
                for y in range(row * samples, (row + 1) * samples):
                    for x in range(column * samples, (column + 1) * samples):
                        face = face_indices[frame, np.uint32(y), np.uint32(x)]
                        if face < 0:
                            red = red + background_sample[0]
                            green = green + background_sample[1]
                            blue = blue + background_sample[2]
                            continue
                        part = face_parts[face]
                        cosine = (
                            normals[face, 0] * light[part, 0]
                            + normals[face, 1] * light[part, 1]
                            + normals[face, 2] * light[part, 2]
                        )
                        intensity = AMBIENT + (1 - AMBIENT) * abs(cosine)
                        red += np.float32(colours[face, 0] * intensity * sample_weight)
                        green += np.float32(colours[face, 1] * intensity * sample_weight)
                        blue += np.float32(colours[face, 2] * intensity * sample_weight)
                output_row[3 * column] = red
                output_row[3 * column + 1] = green
                output_row[3 * column + 2] = blue
                center_face = face_indices[frame, row * samples + samples // 2, column * samples + samples // 2]
                parts[frame, row, column] = face_parts[center_face] if center_face >= 0 else -1
