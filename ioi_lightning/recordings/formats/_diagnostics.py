"""Builds the error message for a path in which no reader finds an episode."""

import re
import shlex
from collections import Counter
from pathlib import Path

from ioi_lightning.errors import format_list
from ioi_lightning.recordings.episode import Recording
from ioi_lightning.recordings.formats import _hdf5
from ioi_lightning.recordings.formats._files import files_under

_READER_HINT = "write a reader for it and pass that to --reader (docs/guides/custom-reader.md)"
_CONVERT_HINT = f"Convert it to LeRobot, or to one video and one CSV file of joints per episode, or {_READER_HINT}."
_UNSUPPORTED_FORMATS = {
    r"\.tfrecords?(-\d+-of-\d+)?$|\.array_record": (
        "an RLDS (TensorFlow Datasets) dataset",
        "Most of Open X-Embodiment is on Hugging Face in LeRobot format: pass the Hub id of such a copy. To convert "
        f"your own data to LeRobot, use openx2lerobot from any4lerobot, or else {_READER_HINT}.",
    ),
    r"/trajectory\.h5$": ("raw DROID recordings", _CONVERT_HINT),
    r"\.(bag|mcap|db3)$": ("ROS bags", _CONVERT_HINT),
    r"\.zarr(/|\.zip$)|/zarr\.json$": ("a Zarr store", _CONVERT_HINT),
    r"\.lance(/|$)": ("Lance tables", _CONVERT_HINT),
    r"\.rrd$": ("Rerun recordings", _CONVERT_HINT),
    r"/meta_data/info\.json$": ("a LeRobot v1 dataset", "Convert it to v2.1 or v3.0 with LeRobot's scripts."),
    r"\.parquet$": ("Parquet tables without LeRobot's meta/info.json", "Pass the directory that contains 'meta'."),
    r"\.(zip|tar|tgz|tar\.\w+|7z|rar)$": ("an archive", "Extract it, and pass the directory."),
    r"\.(pkl|pickle|pt|pth)$": ("pickle files", _CONVERT_HINT),
}
"""A description and a hint for each format, by a regular expression for its lowercase file paths."""
_DATASET_ROOT_PATTERN = re.compile(r"(.*)/(meta/info\.json|annotation/[^/]+/[^/]+\.json)")
"""Captures the root of a dataset whose reader does not search subdirectories."""


def explain_missing_episodes(path: Path, recording: Recording | None) -> str:
    """Return a message that says what ``path`` contains and how to make it readable.

    Args:
        recording: The empty result of the reader that recognized ``path``, if any.
    """
    notes = recording.notes if recording else []
    no_episodes_message = " ".join([f"{path} has no episode with both video and signals.", *notes])
    if recording and recording.format != "folder":
        return no_episodes_message
    files = files_under(path, [""])
    if message := _diagnose_wrong_root(path, files) or _diagnose_unsupported_format(path, files):
        return message
    if recording:
        return no_episodes_message
    suffix_counts = Counter(file.suffix.lower() or "other" for file in files)
    file_summary = format_list([f"{count} {suffix}" for suffix, count in suffix_counts.most_common()], 6)
    return (
        f"{path} is not in a supported format (its files: {file_summary}). Pass the root of a dataset in a format of "
        f"docs/reference/formats.md, such as one video and one CSV file of the same name per episode, or "
        f"{_READER_HINT}."
    )


def _diagnose_wrong_root(path: Path, files: list[Path]) -> str | None:
    matches = (_DATASET_ROOT_PATTERN.fullmatch(file.relative_to(path).as_posix()) for file in files)
    if relative_roots := dict.fromkeys(match[1] for match in matches if match):
        roots = [shlex.quote(str(path / root)) for root in relative_roots]
        return f"{path} is a directory of datasets: {format_list(roots, 8)}. Pass the path of each dataset to use."
    for directory in path.absolute().parents:
        if (directory / "meta/info.json").is_file():
            return f"{path} is part of a LeRobot dataset. Pass its root directory, {directory}."
    return None


def _diagnose_unsupported_format(path: Path, files: list[Path]) -> str | None:
    hdf5_file = next((file for file in files if file.suffix.lower() in _hdf5.SUFFIXES), None)
    if hdf5_file and hdf5_file.name != "trajectory.h5":
        with _hdf5.open_hdf5(hdf5_file) as root:
            dataset_names = format_list(_hdf5.find_datasets(root), 8)
        return (
            f"{hdf5_file} is HDF5 in a layout other than RoboTwin's, robomimic's or ALOHA's. "
            f"It contains: {dataset_names}. {_CONVERT_HINT}"
        )
    for pattern, (description, hint) in _UNSUPPORTED_FORMATS.items():
        for file in files:
            if re.search(pattern, "/" + file.as_posix().lower()):
                return f"{path} contains {description} ({file.name}), an unsupported format. {hint}"
    return None
