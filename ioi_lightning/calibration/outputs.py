"""Writes the output files of a calibration: the mapping, an overlay image and an overlay video."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ioi_lightning.calibration.camera_fitter import CameraResult
from ioi_lightning.calibration.episodes import sample_evenly
from ioi_lightning.calibration.mapping_update import format_mapping
from ioi_lightning.calibration.overlay import MAX_VIEWS, draw_overlays
from ioi_lightning.calibration.rendered_frames import FPS, EpisodeView
from ioi_lightning.errors import InputError
from ioi_lightning.media.video import open_mp4_writer
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.mapping import Mapping
from ioi_lightning.storage.manifest import OutputManifest


def check_output_files(mapping_file: Path) -> list[Path]:
    """Return the paths of the mapping, the image and the video. Raise ``InputError`` if one must not be written."""
    if mapping_file.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"{mapping_file}: a mapping's name must end in .yaml.")
    files = [mapping_file, mapping_file.with_suffix(".png"), mapping_file.with_suffix(".mp4")]
    for file in (*files, _get_rejection_file(mapping_file)):
        OutputManifest.for_file(file).check_writable(file.name)
    return files


def write_outputs(mapping: Mapping, results: Sequence[CameraResult], files: Sequence[Path]) -> None:
    """Write ``files``, from ``check_output_files``. The mapping is last, so it never exists without its overlays."""
    mapping_file, image_file, video_file = files
    converter = ActionConverter(mapping.build_robot(), mapping.actions, mapping.hold)
    with (
        OutputManifest.for_file(video_file).atomic_write(video_file.name) as temp_path,
        open_mp4_writer(temp_path, FPS) as write_frame,
    ):
        contact_sheet = draw_overlays(mapping, converter, _select_views(results), write_frame)
    with OutputManifest.for_file(image_file).atomic_write(image_file.name) as temp_path:
        contact_sheet.save(temp_path, "PNG")
    OutputManifest.for_file(mapping_file).write(mapping_file.name, format_mapping(mapping, mapping_file))


def write_rejected_fits(results: Sequence[CameraResult], mapping_file: Path) -> list[str]:
    """Write the first rejected fit of each camera to one image. Return a line that names the file, if there is one."""
    images: dict[str, Image.Image] = {}
    for result in results:
        for station in result.rejected:
            if station.image:
                images.setdefault(result.name, station.image)
    file = _get_rejection_file(mapping_file)
    manifest = OutputManifest.for_file(file)
    if not images:
        if manifest.is_unmodified(file.name):  # It is from an earlier run.
            file.unlink()
        return []
    with manifest.atomic_write(file.name) as temp_path:
        Image.fromarray(np.concatenate(list(map(np.asarray, images.values())))).save(temp_path, "PNG")
    return [f"{file} shows the rejected fits. The outline is green where it lies on an edge, and red elsewhere."]


def _get_rejection_file(mapping_file: Path) -> Path:
    return mapping_file.with_name(f"{mapping_file.stem}_rejected.png")


def _select_views(results: Sequence[CameraResult]) -> list[EpisodeView]:
    """Return a few episodes of each accepted station."""
    views_per_station = max(4 // sum(len(result.accepted) for result in results), 1)
    views = []
    for result in results:
        for station in result.accepted:
            views += [EpisodeView(result.name, source) for source in sample_evenly(station.episodes, views_per_station)]
    return sample_evenly(views, MAX_VIEWS)
