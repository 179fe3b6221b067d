"""Opens a LeRobot dataset on the Hugging Face Hub. Tables are downloaded immediately, and videos on demand."""

import glob
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ioi_lightning.errors import InputError
from ioi_lightning.recordings.episode import Episode, Recording
from ioi_lightning.recordings.formats import lerobot
from ioi_lightning.recordings.formats._diagnostics import explain_missing_episodes
from ioi_lightning.recordings.formats._lerobot_metadata import INFO_FILE, LeRobotMetadata
from ioi_lightning.storage import hub

_METADATA_PATTERNS = ("meta/*", "ioi.yaml")
_NON_MP4_PATTERN = "*[!4]"
_VERSION_TAGS = ("v3.0", "v2.1", "v2.0")
"""LeRobot loads the tag of its format version, which can differ from the main branch."""


def open_hub_lerobot(repo_id: str, cameras: Sequence[str]) -> tuple[Path, Recording] | None:
    """Return the local path and the episodes of ``repo_id``, or None if it is not a LeRobot dataset.

    Args:
        cameras: The cameras whose videos are downloaded immediately.
    """
    path, revision = _download_metadata(repo_id)
    if not (path / INFO_FILE).exists():
        return None
    metadata = LeRobotMetadata(path)

    def download_patterns(*patterns: str) -> None:
        hub.download_snapshot(repo_id, patterns, "dataset", revision)

    def download_file(file: Path) -> None:
        download_patterns(glob.escape(file.relative_to(path).as_posix()))

    def download_videos(keys: Sequence[str]) -> None:
        if video_keys := [key for key in keys if metadata.features[key]["dtype"] == "video"]:
            download_patterns(*(metadata.get_glob_pattern("video_path", glob.escape(key)) for key in video_keys))

    # A mapping file can refer to a URDF and meshes anywhere in the repository.
    has_mapping = (path / "ioi.yaml").exists()
    download_patterns(_NON_MP4_PATTERN if has_mapping else metadata.get_glob_pattern("data_path"))
    recording = lerobot.read(path, download_file)
    if not recording or not recording.episodes:
        raise InputError(explain_missing_episodes(path, recording))

    selected_cameras = [recording.resolve_camera_name(camera, repo_id) for camera in cameras]
    if not selected_cameras:
        notes = list(recording.notes)
        if not all(footage.file.exists() for episode in recording.episodes for footage in episode.cameras.values()):
            notes.append("Videos are downloaded and validated on demand.")
        return path, replace(recording, notes=notes, download=download_videos)
    download_videos(selected_cameras)
    episodes = [_drop_missing_cameras(episode, selected_cameras) for episode in recording.episodes]
    return path, replace(recording, episodes=episodes)


def _drop_missing_cameras(episode: Episode, downloaded_cameras: list[str]) -> Episode:
    """Remove the cameras whose files are missing after their download, and thus missing on the Hub."""
    cameras = {
        key: footage
        for key, footage in episode.cameras.items()
        if key not in downloaded_cameras or footage.file.exists()
    }
    return replace(episode, cameras=cameras)


def _download_metadata(repo_id: str) -> tuple[Path, str | None]:
    """Return the snapshot directory and its revision. Trying each tag, rather than listing them, also works offline."""
    from huggingface_hub.errors import LocalEntryNotFoundError, RevisionNotFoundError

    for tag in _VERSION_TAGS:
        try:
            return hub.download_snapshot(repo_id, _METADATA_PATTERNS, "dataset", tag), tag
        except InputError as error:
            if not isinstance(error.__context__, RevisionNotFoundError | LocalEntryNotFoundError):
                raise
    return hub.download_snapshot(repo_id, _METADATA_PATTERNS, "dataset"), None
