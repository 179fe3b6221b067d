"""Extracts face colours from mesh materials, and selects a background colour that contrasts with them."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ioi_lightning.errors import InputError
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.robot.assets import resolve_mesh_reference
from ioi_lightning.runtime.files import require_file

_EXPORTER_DEFAULT_GREYS = (0.4, 0.5, 0.6, 0.64, 0.8)
"""The grey levels that trimesh, Maya, Assimp and Blender assign to a mesh without a material."""
_BACKGROUNDS = ((0.25,) * 3, (0.85,) * 3, (0.4,) * 3, (0.55,) * 3, (0.1,) * 3, (0.15, 0.35, 0.75), (0.15, 0.6, 0.25))
_SHADING_LEVELS = np.linspace(0.7, 1, 7)
"""The approximate range of shading factors of surfaces that face the camera."""
_MIN_CONTRAST = 0.1
_SUFFICIENT_CONTRAST = 0.2
_MIN_AREA_FRACTION = 0.0005
"""Smaller parts are ignored, because URDFs often mark a coordinate frame with a 1 mm box."""


def make_texture_resolver(mesh: Path, missing_files: list[str]) -> Any:
    """Return a trimesh resolver for the file ``mesh`` that appends unresolved names to ``missing_files``.

    A missing texture is replaced by one transparent pixel, which ``get_face_colours`` detects. By default trimesh would
    colour the faces white.
    """
    from trimesh.resolvers import FilePathResolver

    class TextureResolver(FilePathResolver):
        def get(self, name: str) -> bytes:
            file = resolve_mesh_reference(name, mesh)
            is_image = not name.strip().lower().endswith((".mtl", ".bin"))
            if file and (not is_image or read_texture(file)):
                return file.read_bytes()
            missing_files.append(name.strip())
            if not is_image:
                raise FileNotFoundError(name)
            buffer = io.BytesIO()
            Image.new("RGBA", (1, 1)).save(buffer, "PNG")
            return buffer.getvalue()

    return TextureResolver(str(mesh))


def read_texture(file: Path) -> Image.Image | None:
    """Return the RGBA image in ``file``, or None if it is unreadable."""
    try:
        with Image.open(require_file(file)) as image:
            return image.convert("RGBA")
    except OSError, InputError, Image.DecompressionBombError:
        return None


def sample_texture(image: Image.Image, uv: np.ndarray) -> np.ndarray:
    """Return the RGB values (faces, 3) in [0, 1] at ``uv`` (faces, 2), or the image's mean where ``uv`` is NaN."""
    from trimesh.visual.color import uv_to_color

    image = image.convert("RGBA")
    colours = np.asarray(uv_to_color(np.nan_to_num(uv), image))[:, :3]
    mean_colour = np.asarray(image)[..., :3].mean((0, 1))
    return np.where(np.isnan(uv[:, :1]), mean_colour, colours) / 255


def get_face_uv(mesh: Any) -> np.ndarray:
    """Return the texture coordinates (faces, 2) of the face centroids of a ``Trimesh``, or NaN if it has none."""
    uv = getattr(mesh.visual, "uv", None)
    if uv is None or len(uv) != len(mesh.vertices):
        return np.full((len(mesh.faces), 2), np.nan)
    return np.asarray(uv[mesh.faces].mean(1))


def get_face_colours(mesh: Any) -> np.ndarray:
    """Return the RGB values (faces, 3) in [0, 1] of a ``Trimesh``, or NaN if its file specifies no colour."""
    visual = mesh.visual
    unspecified = np.full((len(mesh.faces), 3), np.nan)
    if visual is None or visual.kind is None:
        return unspecified
    if visual.kind != "texture":
        return np.asarray(visual.face_colors[:, :3] / 255)
    material = visual.material
    is_pbr = hasattr(material, "baseColorFactor")
    has_base_colour = is_pbr and material.baseColorFactor is not None
    image = material.baseColorTexture if is_pbr else material.image
    if image is None:
        has_colour = has_base_colour if is_pbr else "kd" in material.kwargs
        return np.tile(material.main_color[:3] / 255, (len(mesh.faces), 1)) if has_colour else unspecified
    is_missing = image.size == (1, 1) and image.mode == "RGBA" and not np.asarray(image).any()
    is_trimesh_placeholder = image.size == (2, 2) and image.format is None
    if is_missing or is_trimesh_placeholder:
        return unspecified
    tint = material.baseColorFactor[:3] / 255 if has_base_colour else 1
    return sample_texture(image, get_face_uv(mesh)) * tint


def is_exporter_default(colours: np.ndarray) -> bool:
    """Return whether all ``colours`` (faces, 3) equal a grey that exporters assign in the absence of a material."""
    return any(np.allclose(colours, grey, atol=0.004) for grey in _EXPORTER_DEFAULT_GREYS)


def select_background_colour(default: Sequence[float], parts: Sequence[Mesh]) -> Sequence[float]:
    """Return an RGB colour that contrasts with all ``parts``.

    It is ``default`` if that has the minimum contrast. Otherwise it is the first candidate with sufficient contrast, or
    else the candidate with the highest.
    """
    min_area = _MIN_AREA_FRACTION * sum(part.areas.sum() for part in parts)
    parts = [part for part in parts if part.areas.sum() > min_area]
    if _compute_contrast(default, parts) >= _MIN_CONTRAST:
        return default
    return max(_BACKGROUNDS, key=lambda colour: min(_compute_contrast(colour, parts), _SUFFICIENT_CONTRAST))


def _compute_contrast(background: Sequence[float], parts: Sequence[Mesh]) -> float:
    """Return the minimum over ``parts`` of the area-weighted median of the L-infinity distance to ``background``."""
    contrasts = []
    for part in parts:
        shaded = _SHADING_LEVELS[:, None, None] * part.colours  # (levels, faces, 3)
        distances = np.abs(shaded - background).max(2).min(0)
        contrasts.append(np.quantile(distances, 0.5, weights=part.areas, method="inverted_cdf"))
    return float(min(contrasts, default=1))
