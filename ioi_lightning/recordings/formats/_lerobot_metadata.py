"""Parses the ``meta`` directory of a LeRobot v2 or v3 dataset."""

import json
import re
from pathlib import Path
from typing import Any

from ioi_lightning.errors import InputError
from ioi_lightning.media.image_decoding import is_depth_name
from ioi_lightning.recordings.episode import parse_split_name
from ioi_lightning.recordings.formats._coercion import to_dict, to_int, to_positive_float, to_string
from ioi_lightning.recordings.formats._files import files_under
from ioi_lightning.recordings.formats._parquet import read_columns
from ioi_lightning.runtime.files import read_json, read_text

INFO_FILE = "meta/info.json"
_DEFAULT_CHUNK_SIZE = 1000

Record = dict[str, Any]


class LeRobotMetadata:
    """The features, episodes, tasks and path templates of the dataset at ``path``.

    A ``template_name`` is "data_path" or "video_path", the keys of the path templates in info.json.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.info = to_dict(read_json(path / INFO_FILE))
        self.version = "v" + str(self.info.get("codebase_version") or "").removeprefix("v")
        if not self.version.startswith(("v2", "v3")):
            raise InputError(
                f"{path / INFO_FILE} has the unsupported codebase_version {self.info.get('codebase_version')}. "
                "Convert the dataset to LeRobot v2.1 or v3.0."
            )
        storage_format = to_string(self.info.get("storage_format"))
        if storage_format not in ("", "lerobot") or (path / "frames.lance").exists():
            raise InputError(
                f"{path} is a LeRobot dataset in the storage format {(storage_format or 'lance').title()}, which is "
                "not read. Use a copy in LeRobot's default storage format, with Parquet and MP4 files."
            )
        self.is_v2 = self.version.startswith("v2")
        self.features = {key: to_dict(feature) for key, feature in to_dict(self.info.get("features")).items()}
        self.camera_keys = [key for key, feature in self.features.items() if feature.get("dtype") in ("video", "image")]
        self.fps = to_positive_float(self.info.get("fps"))
        self.files = [path / INFO_FILE]
        """The metadata files that were read."""
        self.episodes = self._read_episodes()
        """The record of each episode, by episode index."""
        self._tasks = {
            to_int(record.get("task_index")): to_string([record.get("task"), record.get("__index_level_0__")])
            for record in self._read_records([path / "meta/tasks.parquet"], path / "meta/tasks.jsonl")
        }

    def _read_episodes(self) -> dict[int, Record]:
        parquet_files = files_under(self.path / "meta/episodes", [".parquet"])
        episodes: dict[int, Record] = {}
        for record in self._read_records(parquet_files, self.path / "meta/episodes.jsonl"):
            index = to_int(record.get("episode_index"))
            if index is None:
                continue
            first_record = episodes.setdefault(index, record)
            if str(first_record) != str(record):  # Compared as strings, so that NaN equals NaN.
                raise InputError(
                    f"{self.path / 'meta'} lists episode {index} twice. Merge or convert the dataset again."
                )
        return episodes

    def _read_records(self, parquet_files: list[Path], jsonl_file: Path) -> list[Record]:
        """Prefer JSON Lines for v2 and Parquet for v3, because a conversion can leave stale files of the other."""
        alternatives = [[jsonl_file], parquet_files] if self.is_v2 else [parquet_files, [jsonl_file]]
        for candidates in alternatives:
            if files := [file for file in candidates if file.is_file() and file.stat().st_size]:
                self.files += files
                return [record for file in files for record in _read_record_file(file)]
        return []

    def get_task(self, episode_index: int, task_index: int | None) -> str:
        """Return the episode's first task, or else the task at ``task_index``, or else an empty string."""
        return to_string([self.episodes.get(episode_index, {}).get("tasks"), self._tasks.get(task_index)])

    def get_split(self, episode_index: int) -> str | None:
        """Return the split that contains the episode. A split is a range "start:stop" or a list of indices."""
        for name, members in to_dict(self.info.get("splits")).items():
            bounds = re.fullmatch(r"(\d*):(\d*)", to_string(members).replace(" ", ""))
            if bounds and int(bounds[1] or 0) <= episode_index < int(bounds[2] or episode_index + 1):
                return parse_split_name(name)
            if isinstance(members, list) and episode_index in members:
                return parse_split_name(name)
        return None

    def is_depth(self, key: str) -> bool:
        """Return whether the camera ``key`` is a depth stream, by its flag, name or pixel format."""
        feature = self.features[key]
        video_info = to_dict(feature.get("video_info")) | to_dict(feature.get("info"))
        has_depth_flag = video_info.get("video.is_depth_map") is True or video_info.get("is_depth_map") is True
        has_depth_format = bool(re.match(r"gray\D*\d\d", str(video_info.get("video.pix_fmt"))))
        return has_depth_flag or is_depth_name(key) or has_depth_format

    def _get_template(self, template_name: str) -> str:
        template = to_string(self.info.get(template_name))
        if not template or Path(template).is_absolute():
            raise InputError(f"{self.path / INFO_FILE} needs a {template_name} relative to the dataset root. Add one.")
        return template

    def get_glob_pattern(self, template_name: str, video_key: str = "*") -> str:
        """Return a pattern that matches all data files, or all video files of ``video_key``."""
        return re.sub(r"\{.*?\}", "*", self._get_template(template_name).replace("{video_key}", video_key))

    def format_path(
        self, template_name: str, episode_index: int, chunk_index: int, file_index: int, video_key: str = ""
    ) -> Path:
        """Fill in a path template, accepting each variable name that published datasets use."""
        template = self._get_template(template_name)
        try:
            return self.path / template.format(
                video_key=video_key,
                episode_index=episode_index,
                chunk_index=chunk_index,
                episode_chunk=chunk_index,
                file_index=file_index,
                episode_file=file_index,
            )
        except (LookupError, ValueError, AttributeError, TypeError) as error:
            raise InputError(
                f"{self.path / INFO_FILE}: {template_name} is not a valid template ({error!r}). Correct it."
            ) from None

    def get_episode_file(self, template_name: str, episode_index: int, video_key: str = "") -> Path | None:
        """Return the episode's data file or its video of ``video_key``, or None if the metadata does not locate it."""
        if self.is_v2:
            chunk_size = to_int(self.info.get("chunks_size")) or _DEFAULT_CHUNK_SIZE
            return self.format_path(template_name, episode_index, episode_index // chunk_size, episode_index, video_key)
        record = self.episodes.get(episode_index, {})
        prefix = f"videos/{video_key}" if video_key else "data"
        chunk_index = to_int(record.get(f"{prefix}/chunk_index", 0))
        file_index = to_int(record.get(f"{prefix}/file_index", 0 if video_key else None))
        if chunk_index is None or file_index is None:
            return None
        return self.format_path(template_name, episode_index, chunk_index, file_index, video_key)


def _read_record_file(file: Path) -> list[Record]:
    if file.suffix == ".parquet":
        return list(read_columns(file, lambda field: not field.name.startswith("stats")).to_pylist())
    records = []
    for line_number, line in enumerate(read_text(file).split("\n"), 1):
        try:
            records.append(to_dict(json.loads(line.strip() or "{}")))
        except json.JSONDecodeError as error:
            raise InputError(f"{file}, line {line_number}, is not valid JSON ({error.msg}). Correct it.") from None
    return records
