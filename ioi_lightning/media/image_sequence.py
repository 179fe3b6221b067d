"""Groups numbered image files into sequences, one for each camera."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.media.image_decoding import decode_image
from ioi_lightning.runtime.files import require_file

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
_NUMBER_PATTERN = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_SEPARATORS = "_-. "


@dataclass(frozen=True)
class ImageSequence:
    """The image files that are the frames of one camera, in order."""

    label: str
    """Distinguishes sequences in one directory: ``left`` for left_0.png beside right_0.png. Otherwise empty."""
    files: list[Path]
    frame_numbers: list[Decimal]
    """The number in each file's name, which is an index or a timestamp."""

    @property
    def path(self) -> Path:
        """The directory of the files, joined with ``label``."""
        return self.files[0].parent / self.label

    def read_frames(self, frame_indices: Iterable[int]) -> Iterator[np.ndarray]:
        """Yield the uint8 RGB frames (H, W, 3) at ``frame_indices``."""
        for index in frame_indices:
            yield read_image(self.files[index])


def read_image(file: Path) -> np.ndarray:
    """Read an image file as a uint8 RGB array (H, W, 3)."""
    return np.asarray(decode_image(require_file(file).read_bytes(), file))


def find_image_sequences(files: Iterable[Path]) -> list[ImageSequence]:
    """Group ``files`` by directory and name pattern. Files without a number, such as preview.png, are ignored."""
    files_by_pattern: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for file in files:
        if _NUMBER_PATTERN.search(file.stem):
            files_by_pattern[file.parent, _NUMBER_PATTERN.sub("#", file.stem)].append(file)
    sequences_by_directory: dict[Path, list[ImageSequence]] = defaultdict(list)
    for (directory, _), matching_files in files_by_pattern.items():
        sequences_by_directory[directory] += _split_by_camera(matching_files)
    unlabelled = []
    labelled = []
    for sequences in sequences_by_directory.values():
        if len(sequences) == 1:
            unlabelled.append(replace(sequences[0], label=""))
        else:
            labelled += sequences
    return unlabelled + labelled


def _split_by_camera(files: list[Path]) -> list[ImageSequence]:
    """Split files with one name pattern, such as cam1_007, into sequences.

    The number with the most distinct values is the frame number. The rest of the name identifies the camera.
    """
    numbers = {file: list(map(Decimal, _NUMBER_PATTERN.findall(file.stem))) for file in files}
    distinct_counts = [len(set(column)) for column in zip(*numbers.values())]
    frame_field = max(range(len(distinct_counts)), key=lambda field: (distinct_counts[field], field))
    sorted_files = sorted(files, key=numbers.__getitem__)

    files_by_label: dict[str, list[Path]] = defaultdict(list)
    for file in sorted_files:
        match = list(_NUMBER_PATTERN.finditer(file.stem))[frame_field]
        label = file.stem[: match.start()] + file.stem[match.end() :]
        files_by_label[label.strip(_SEPARATORS)].append(file)
    # With more cameras than frames per camera, the other numbers are parts of a date or a time of day.
    if len(files_by_label) ** 2 > len(files) and len(files_by_label) > 2:
        files_by_label = {_NUMBER_PATTERN.sub("", files[0].stem).strip(_SEPARATORS): sorted_files}

    sequences = []
    for label, camera_files in files_by_label.items():
        for previous, current in pairwise(camera_files):
            if numbers[previous] == numbers[current]:
                raise InputError(f"{previous} and {current.name} have the same frame number. Remove one.")
        sequences.append(ImageSequence(label, camera_files, [numbers[file][frame_field] for file in camera_files]))
    return sequences
