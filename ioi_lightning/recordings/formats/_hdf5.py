"""File discovery, signal extraction and frame decoding for the HDF5 formats."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.media import image_decoding
from ioi_lightning.recordings.channel_order import CHANNEL_ORDER_NOTES
from ioi_lightning.recordings.episode import Episode, Footage, check_frame_count, to_signal_array
from ioi_lightning.recordings.formats._files import episode_id, files_under, format_skipped_notes, sample_evenly
from ioi_lightning.recordings.selection import MAX_LISTED_EPISODES
from ioi_lightning.runtime.files import require_file

SUFFIXES = (".hdf5", ".h5", ".hdf")
_SAMPLED_FILE_COUNT = 32
_MAX_SIGNAL_WIDTH = 4096
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
_RGB_TAG = b"XPL-RGB1"


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    """Yield the root group of ``path`` for reading, and convert I/O errors and missing keys to ``InputError``."""
    import h5py

    try:
        # Reading needs no lock, and many cluster file systems do not support locking.
        with h5py.File(require_file(path), "r", locking=False) as root:
            yield root
    except OSError as error:
        if error.errno:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from None
        if "plugin" in str(error) or "filter" in str(error):
            raise InputError(f"{path} needs a filter that h5py lacks ({error}). Repack it with gzip.") from None
        raise InputError(f"{path} is damaged or truncated ({error}). Copy or download it again.") from None
    except KeyError as error:
        raise InputError(f"{path} lacks a required dataset: {error}. See docs/reference/formats.md.") from None


def read_matching_files(
    path: Path, matches_format: Callable[[Any], object], add_file: Callable[[Path, Any], None], notes: list[str]
) -> dict[str, str]:
    """Call ``add_file(file, root)`` for each HDF5 file under ``path`` for which ``matches_format(root)`` is true.

    Nothing is read if no file of a sample matches. Otherwise the files that do not match are listed in ``notes``.

    Returns:
        The error message of each damaged file, by episode id.
    """
    files = files_under(path, SUFFIXES)
    if not any(_is_matching_file(file, matches_format) for file in sample_evenly(files, _SAMPLED_FILE_COUNT)):
        return {}
    skipped_files = []
    unreadable = {}
    for file in files:
        try:
            if file.exists() and file.stat().st_size:
                with open_hdf5(file) as root:
                    if matches_format(root):
                        add_file(file, root)
                        continue
            skipped_files.append(episode_id(file, path) + file.suffix)
        except InputError as error:
            unreadable[episode_id(file, path)] = str(error)
    notes += format_skipped_notes(
        "HDF5 file(s) that are empty or in another layout", skipped_files, MAX_LISTED_EPISODES
    )
    return unreadable


def _is_matching_file(file: Path, matches_format: Callable[[Any], object]) -> bool:
    with suppress(InputError), open_hdf5(file) as root:
        return bool(matches_format(root))
    return False


def get_members(group: Any) -> dict[str, Any]:
    """Return the direct members of ``group``, without broken links. Anything that is not a group has none."""
    items = group.items() if hasattr(group, "items") else ()
    return {name: member for name, member in items if member is not None}


def find_datasets(group: Any) -> dict[str, Any]:
    """Return the non-scalar datasets in ``group`` and its subgroups, by relative path."""
    datasets = {}

    def visit_link(name: str, _link: object) -> None:
        member = group.get(name)
        if getattr(member, "shape", None):
            datasets[name] = member

    if get_members(group):
        group.visititems_links(visit_link)
    return datasets


def read_value(group: Any, name: str) -> Any:
    """Return the contents of the dataset ``name``, or None if there is no such dataset."""
    member = group.get(name)
    return member[()] if hasattr(member, "shape") else None


def read_signals(group: Any) -> dict[str, np.ndarray]:
    """Return each signal under ``group`` as an array (rows, width), by its relative path."""
    return {name: to_signal_array(dataset[:]) for name, dataset in find_datasets(group).items() if is_signal(dataset)}


def is_signal(dataset: Any) -> bool:
    """Return whether ``dataset`` has one low-dimensional numeric vector per row."""
    is_numeric = dataset.dtype.kind in "fiub"
    return is_numeric and np.prod(dataset.shape[1:]) <= _MAX_SIGNAL_WIDTH and not is_image_stream(dataset)


def is_image_stream(dataset: Any) -> bool:
    """Return whether ``dataset`` has one image per row, as an array or encoded as JPEG or PNG."""
    if dataset.ndim > 2:
        has_image_shape = image_decoding.count_channels(dataset.shape) is not None
        return has_image_shape and (dataset.ndim == 4 or min(dataset.shape[1:]) >= 16)
    has_byte_rows = dataset.dtype.kind in "SOV" if dataset.ndim == 1 else dataset.dtype == np.uint8
    return has_byte_rows and len(dataset) > 0 and bytes(dataset[0]).startswith(_IMAGE_SIGNATURES)


def select_color_streams(datasets: dict[str, Any], depth_names: list[str]) -> dict[str, Any]:
    """Return the color image streams among ``datasets``, and append the names of depth streams to ``depth_names``."""
    color_streams = {}
    for name, dataset in datasets.items():
        if not is_image_stream(dataset):
            continue
        if _is_depth_stream(name, dataset):
            depth_names.append(name)
        else:
            color_streams[name] = dataset
    return color_streams


def format_channel_order_notes(episodes: list[Episode], has_encoded_images: bool) -> list[str]:
    """Return a note on the assumed channel order of encoded images, which their files do not state."""
    is_bgr = any(footage.is_bgr for episode in episodes for footage in episode.cameras.values())
    return [CHANNEL_ORDER_NOTES[is_bgr]] if has_encoded_images else []


def _is_depth_stream(name: str, dataset: Any) -> bool:
    if image_decoding.is_depth_name(name):
        return True
    if dataset.ndim > 2:
        return image_decoding.is_depth_array(dataset)
    return image_decoding.is_depth_image(bytes(dataset[0]))


def make_footage(file: Path, dataset: Any, length: int, flip_vertically: bool = False, is_bgr: bool = False) -> Footage:
    """Return a lazy reader of the image stream ``dataset`` in ``file``, for an episode of ``length`` rows.

    Args:
        is_bgr: Whether the writer passed RGB arrays to OpenCV's encoder, which exchanges red and blue. It does not
            apply to arrays, or to images with XPolicyLab's RGB tag.
    """
    is_bgr = is_bgr and is_encoded(dataset)
    validate = partial(check_frame_count, f"{file}: {dataset.name}", len(dataset), length, max_extra_frames=1)
    read_frames = partial(_read_frames, file, dataset.name, flip_vertically, is_bgr, validate)
    return Footage(file, read_frames, validate, is_bgr=is_bgr and not (len(dataset) and _RGB_TAG in bytes(dataset[0])))


def is_encoded(dataset: Any) -> bool:
    """Return whether the image stream ``dataset`` holds JPEG or PNG files, and not arrays of pixels."""
    return bool(dataset.ndim <= 2)


def _read_frames(
    file: Path, name: str, flip_vertically: bool, is_bgr: bool, validate: Callable[[], None], frame_indices: range
) -> Iterator[np.ndarray]:
    validate()
    location = f"{file}: {name}"
    with open_hdf5(file) as root:
        dataset = root[name]
        if dataset.ndim > 2:
            frames = image_decoding.read_array_frames(dataset, frame_indices, location)
        else:
            frames = (
                _decode_frame(bytes(dataset[index]), f"{location}, frame {index},", is_bgr) for index in frame_indices
            )
        for frame in frames:
            yield frame[::-1] if flip_vertically else frame


def _decode_frame(content: bytes, location: str, is_bgr: bool) -> np.ndarray:
    image = image_decoding.decode_image(content, location)
    frame = np.asarray(image)
    return frame[..., ::-1] if is_bgr and image.info.get("comment") != _RGB_TAG else frame
