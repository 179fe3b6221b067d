"""Writes generated episodes as a LeRobot v3.0 dataset, with one data file and one video file per episode."""

import json
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from ioi_lightning.errors import InputError
from ioi_lightning.media.video import open_mp4_writer
from ioi_lightning.recordings.lerobot_statistics import compute_histogram, compute_image_statistics, compute_statistics
from ioi_lightning.recordings.provenance import SEEN_EPISODES_FILE, SeenEpisodes
from ioi_lightning.storage.atomic import write_text

_CAMERA_KEY = "observation.images.camera"
_DATA_TEMPLATE = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_VIDEO_TEMPLATE = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_FILES_PER_CHUNK = 1000


class LeRobotWriter:
    """Writes episodes in which ``observation.state`` is each frame's joint positions, and ``action`` the next frame's.

    Args:
        frame_size: (height, width) of the frames.
    """

    def __init__(self, directory: Path, joint_names: Sequence[str], frame_size: tuple[int, int], fps: int) -> None:
        self._directory = directory
        self._joint_names = list(joint_names)
        self._frame_size = frame_size
        self._fps = fps
        self._episode_records: list[dict[str, Any]] = []
        self._task_indices: dict[str, int] = {}
        self._features: dict[str, dict[str, Any]] = {}
        self._column_values: dict[str, list[np.ndarray]] = defaultdict(list)
        self._histograms: list[np.ndarray] = []
        self._total_frames = 0

    @contextmanager
    def record_episode(
        self, task: str, joints: np.ndarray, success: bool | None = None
    ) -> Iterator[Callable[[np.ndarray], None]]:
        """Yield a function that appends uint8 frames (n, H, W, 3), and write the episode on exit.

        Args:
            joints: (T, J) joint positions. The appended frames must total T.
            success: The value of ``next.success`` in the last row. If None, that column is omitted.
        """
        episode_index = len(self._episode_records)
        chunk_index, file_index = divmod(episode_index, _FILES_PER_CHUNK)
        file_indices = {"chunk_index": chunk_index, "file_index": file_index}
        video_file = self._directory / _VIDEO_TEMPLATE.format(video_key=_CAMERA_KEY, **file_indices)
        histograms = []
        with open_mp4_writer(video_file, self._fps) as write_frame:

            def append_frames(frames: np.ndarray) -> None:
                histograms.append(compute_histogram(frames))
                for frame in frames:
                    write_frame(frame)

            yield append_frames
        columns = self._build_columns(episode_index, task, joints, success)
        self._write_data_file(_DATA_TEMPLATE.format(**file_indices), columns)
        length = len(joints)
        self._histograms.append(np.sum(histograms, 0))
        statistics = {name: compute_statistics(values) for name, values in columns.items()}
        statistics[_CAMERA_KEY] = compute_image_statistics(self._histograms[-1], length)
        self._episode_records.append(
            {
                "episode_index": episode_index,
                "tasks": [task],
                "length": length,
                "dataset_from_index": self._total_frames,
                "dataset_to_index": self._total_frames + length,
                "data/chunk_index": chunk_index,
                "data/file_index": file_index,
                f"videos/{_CAMERA_KEY}/chunk_index": chunk_index,
                f"videos/{_CAMERA_KEY}/file_index": file_index,
                f"videos/{_CAMERA_KEY}/from_timestamp": 0.0,
                f"videos/{_CAMERA_KEY}/to_timestamp": length / self._fps,
                **{f"stats/{key}/{name}": value for key in statistics for name, value in statistics[key].items()},
                "meta/episodes/chunk_index": 0,
                "meta/episodes/file_index": 0,
            }
        )
        self._total_frames += length

    def _build_columns(
        self, episode_index: int, task: str, joints: np.ndarray, success: bool | None
    ) -> dict[str, np.ndarray]:
        length = len(joints)
        frame_indices = np.arange(length)
        state = joints.astype(np.float32)
        columns: dict[str, np.ndarray] = {
            "observation.state": state,
            "action": state[np.minimum(frame_indices + 1, length - 1)],
        }
        if success is not None:
            columns["next.success"] = (frame_indices == length - 1) & success
        task_index = self._task_indices.setdefault(task, len(self._task_indices))
        return columns | {
            "timestamp": (frame_indices / self._fps).astype(np.float32),
            "frame_index": frame_indices,
            "episode_index": np.full(length, episode_index),
            "index": self._total_frames + frame_indices,
            "task_index": np.full(length, task_index),
        }

    def _write_data_file(self, relative_path: str, columns: dict[str, np.ndarray]) -> None:
        """Write ``columns`` as Parquet, and update the dataset's features and column values."""
        self._features = {}
        arrays = {}
        for name, values in columns.items():
            is_vector = values.ndim > 1
            names = self._joint_names if is_vector else None
            self._features[name] = {"dtype": values.dtype.name, "shape": [values[0].size], "names": names}
            self._column_values[name].append(values)
            arrays[name] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]) if is_vector else values
        parquet.write_table(pa.table(arrays), self._prepare_path(relative_path))

    def _prepare_path(self, relative_path: str) -> Path:
        path = self._directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write_metadata(self) -> None:
        """Write the ``meta`` directory. Call this after the last episode."""
        statistics = {name: compute_statistics(np.concatenate(values)) for name, values in self._column_values.items()}
        if self._histograms:
            statistics[_CAMERA_KEY] = compute_image_statistics(np.sum(self._histograms, 0), self._total_frames)
        write_text(self._directory / "meta/info.json", json.dumps(self._build_info(), indent=2))
        write_text(self._directory / "meta/stats.json", json.dumps(statistics, indent=2))
        episodes = pa.Table.from_pylist(self._episode_records)
        parquet.write_table(episodes, self._prepare_path("meta/episodes/chunk-000/file-000.parquet"))
        task_names = pd.Index(list(self._task_indices), name="task")
        tasks = pd.DataFrame({"task_index": self._task_indices.values()}, task_names)
        tasks.to_parquet(self._prepare_path("meta/tasks.parquet"))

    def _build_info(self) -> dict[str, Any]:
        height, width = self._frame_size
        camera_feature = {
            "dtype": "video",
            "shape": [height, width, 3],
            "names": ["height", "width", "channels"],
            "info": {
                "video.height": height,
                "video.width": width,
                "video.channels": 3,
                "video.fps": self._fps,
                "video.codec": "h264",
                "video.pix_fmt": "yuv420p",
                "has_audio": False,
            },
        }
        return {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": len(self._episode_records),
            "total_frames": self._total_frames,
            "total_tasks": len(self._task_indices),
            "chunks_size": _FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{len(self._episode_records)}"},
            "data_path": _DATA_TEMPLATE,
            "video_path": _VIDEO_TEMPLATE,
            "features": {_CAMERA_KEY: camera_feature, **self._features},
        }


@contextmanager
def create_lerobot_dataset(
    directory: Path, joint_names: Sequence[str], frame_size: tuple[int, int], fps: int, seen_episodes: SeenEpisodes
) -> Iterator[LeRobotWriter]:
    """Yield a writer for a new dataset, which is moved to ``directory`` atomically when it is complete.

    Args:
        seen_episodes: The episodes that the generating model has seen, which are recorded for leakage checks.
    """
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} is not an empty directory. Choose a new directory for the LeRobot dataset.")
    temp_directory = directory.absolute().with_name(f".part-{uuid.uuid4().hex[:8]}")
    try:
        writer = LeRobotWriter(temp_directory, joint_names, frame_size, fps)
        yield writer
        writer.write_metadata()
        seen_episodes.write(temp_directory / "meta" / SEEN_EPISODES_FILE)
        temp_directory.replace(directory)
    finally:
        shutil.rmtree(temp_directory, ignore_errors=True)
