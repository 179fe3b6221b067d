"""Reads a CSV file of pixel positions of the end effector, from which the camera search starts."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioi_lightning.calibration.episodes import SourceEpisode
from ioi_lightning.calibration.evidence import MIN_KEYPOINTS, Keypoint, compute_intrinsics_scale
from ioi_lightning.errors import InputError, format_list, make_unknown_name_error
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.episode import Recording
from ioi_lightning.runtime.files import read_text

_REQUIRED_COLUMNS = ("episode", "frame", "x", "y")
_OPTIONAL_COLUMNS = ("camera", "link")


class Annotation(NamedTuple):
    """A keypoint, and the ``SourceEpisode.name`` of the episode that shows it."""

    episode: str
    keypoint: Keypoint


def read_annotations(
    path: Path,
    episodes: Sequence[SourceEpisode],
    recording: Recording,
    cameras: Sequence[str],
    converter: ActionConverter,
) -> dict[str, list[Annotation]]:
    """Return the rows of ``path`` by camera name. ``cameras`` are those to calibrate."""
    rows = csv.DictReader(read_text(path).splitlines(), restval="", skipinitialspace=True)
    columns = set(rows.fieldnames or ())
    if not {*_REQUIRED_COLUMNS} <= columns <= {*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS}:
        raise InputError(
            f"{path}: its header must be {','.join(_REQUIRED_COLUMNS)}, and may also have "
            f"{' and '.join(_OPTIONAL_COLUMNS)}."
        )
    annotations = defaultdict(list)
    for row in rows:
        try:
            camera = recording.resolve_camera_name(_get_choice(row, "camera", cameras))
            annotations[camera].append(_parse_row(row, camera, episodes, converter))
        except ValueError as error:
            raise InputError(f"{path}, line {rows.line_num}: {error}") from None
    min_count = min(map(len, annotations.values()), default=0)
    if min_count < MIN_KEYPOINTS:
        raise InputError(f"{path} has {min_count} row(s) for a camera. Give at least {MIN_KEYPOINTS} for each.")
    return dict(annotations)


def _get_choice(row: dict[str, str], column: str, choices: Sequence[str]) -> str:
    """Return the value of an optional ``column``, which may be omitted if there is only one of ``choices``."""
    if not row.get(column) and len(choices) != 1:
        raise InputError(f"add the column '{column}', with one of: {format_list(choices)}.")
    return row.get(column) or choices[0]


def _parse_row(
    row: dict[str, str], camera: str, episodes: Sequence[SourceEpisode], converter: ActionConverter
) -> Annotation:
    episodes = [source for source in episodes if camera in source.episode.cameras]
    matches = [source for source in episodes if row["episode"] in (source.name, source.episode.id)]
    if len(matches) != 1:
        raise make_unknown_name_error("episode", row["episode"], [source.name for source in matches or episodes])
    (source,) = matches
    embodiment = converter.embodiment
    link = _get_choice(row, "link", embodiment.hands)
    if link not in embodiment.hands:
        raise make_unknown_name_error("end-effector link", link, embodiment.hands)
    try:
        frame_index = int(row["frame"])
        pixel = np.array([float(row["x"]), float(row["y"])])
    except ValueError:
        raise InputError("frame must be an integer, and x and y must be numbers.") from None
    if not 0 <= frame_index < source.episode.length:
        raise InputError(f"{source.name} has the frames 0 to {source.episode.length - 1}, and no frame {frame_index}.")
    (frame,) = source.read_frames(camera, range(frame_index, frame_index + 1))
    height, width = frame.shape[:2]
    if not ((pixel >= 0) & (pixel <= (width, height))).all():
        raise InputError(f"x must be from 0 to {width}, and y from 0 to {height}, in pixels from the top left corner.")
    joints = source.read_joints(converter)[frame_index]
    pixel *= compute_intrinsics_scale((height, width))[:2]
    return Annotation(source.name, Keypoint(joints, embodiment.robot.link_names.index(link), pixel))
