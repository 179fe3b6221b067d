"""Row-to-frame alignment, metadata handling and Hub downloads of LeRobot datasets."""

import io
import json
import shutil
from fnmatch import fnmatch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image

from ioi_lightning import InputError
from ioi_lightning.recordings.formats import open_recording
from tests.recordings.samples import decode_frame_number, make_numbered_frames, write_video

ROW_COUNT = 10
VIDEO_TEMPLATE = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"


def write_dataset(
    root, starts=(0, 10, 20), ticks=range(30), fps=30, times=None, ends=None, cameras=("cam",), **overrides
):
    """Write a v3 dataset at 30 Hz. ``starts`` and ``ends`` are in rows, and ``ticks`` in units of 1 / ``fps``."""
    episode_count = len(starts)
    columns = {
        "state": np.arange(2.0 * ROW_COUNT * episode_count).reshape(-1, 2).tolist(),
        "episode_index": np.arange(episode_count).repeat(ROW_COUNT),
        "frame_index": np.tile(np.arange(ROW_COUNT), episode_count),
        "timestamp": np.tile(np.arange(ROW_COUNT) / 30 if times is None else times, episode_count).astype(np.float32),
    }
    records = [{"episode_index": index, "length": ROW_COUNT, "tasks": ["wave"]} for index in range(episode_count)]
    for camera in cameras:
        write_video(
            root / VIDEO_TEMPLATE.format(video_key=camera, chunk_index=0, file_index=0),
            make_numbered_frames(range(len(ticks))),
            fps,
            ticks,
        )
        for record, start, end in zip(records, starts, ends or np.add(starts, ROW_COUNT)):
            location = {"chunk_index": 0, "file_index": 0, "from_timestamp": start / 30, "to_timestamp": end / 30}
            record |= {f"videos/{camera}/{name}": value for name, value in location.items()}
    info = {
        "codebase_version": "v3.0",
        "fps": 30,
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": VIDEO_TEMPLATE,
        "features": {camera: {"dtype": "video"} for camera in cameras} | overrides.get("features", {}),
    }
    tables = {
        "data/chunk-000/file-000.parquet": pa.table(columns | overrides.get("columns", {})),
        "meta/episodes/chunk-000/file-000.parquet": pa.Table.from_pylist(overrides.get("records", list)(records)),
    }
    for name, table in tables.items():
        (root / name).parent.mkdir(parents=True)
        pq.write_table(table, root / name, row_group_size=7)
    (root / "meta/info.json").write_text(json.dumps(info | overrides.get("info", {})))
    return root


def read_frame_numbers(recording, camera="cam"):
    footage = [episode.cameras[camera] for episode in recording.episodes]
    for episode_footage in footage:
        episode_footage.validate()
    return [
        decode_frame_number(frame) for episode_footage in footage for frame in episode_footage.read(range(ROW_COUNT))
    ]


def read_recording(root):
    return open_recording(str(root))[1]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"starts": (0, 11, 22), "ticks": [tick + tick // 10 for tick in range(30)]}, range(30)),
        ({"ticks": range(60), "fps": 60}, range(0, 60, 2)),
        ({"ticks": range(2, 32)}, range(30)),
        ({"starts": (20, 0, 10)}, [*range(20, 30), *range(20)]),
        ({"starts": (0, 20)}, [*range(10), *range(20, 30)]),
        ({"ends": (9, 19, 29)}, range(30)),
        ({"times": np.arange(ROW_COUNT) / 27}, range(30)),
        ({"times": 1e3 + np.arange(ROW_COUNT) / 30, "ticks": range(60), "fps": 60}, range(0, 60, 2)),
        ({"starts": (0,), "ends": (12,), "times": np.r_[0:4, 6:12] / 30}, np.r_[0:4, 6:12]),
        ({"starts": (0,), "ticks": np.r_[0:4, 5:10]}, np.r_[0:4, 3:9]),
    ],
    ids=[
        "gaps",
        "a faster video",
        "a late first frame",
        "another order",
        "a deleted episode",
        "inclusive ends",
        "wall-clock rows",
        "absolute timestamps",
        "dropped rows",
        "a dropped frame",
    ],
)
def test_each_row_gets_the_frame_at_its_timestamp(overrides, expected, tmp_path):
    assert read_frame_numbers(read_recording(write_dataset(tmp_path, **overrides))) == list(expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"starts": (0, 10, 0)}, "episode 2 overlaps episode 0"),
        ({"starts": (0, 7, 20)}, "episode 0 extends into episode 1"),
        ({"starts": (0, 10, 170)}, "before the from_timestamp of episode 2"),
        ({"ticks": range(28)}, "episode 2: its 10 rows end at 0.300 s, and its 8 frames"),
        ({"ticks": range(20), "fps": 20}, "has no matching frame|extends into"),
        ({"starts": (0, 9, 19), "ends": (9, 19, 29)}, "episode 0: .* its video lacks 1 frame"),
        ({"starts": (0,), "ends": (30,)}, "trim the video's end"),
        ({"starts": (0,), "ticks": np.r_[0:3, 7:10]}, "has no matching frame"),
    ],
)
def test_misaligned_frames_raise_without_reporting_truncation(overrides, message, tmp_path):
    with pytest.raises(InputError, match=message) as error_info:
        read_frame_numbers(read_recording(write_dataset(tmp_path, **overrides)))
    assert "truncated" not in str(error_info.value)


def test_surplus_frames_of_a_rerecorded_episode_are_skipped_and_counted(tmp_path):
    recording = read_recording(write_dataset(tmp_path, starts=(0, 10, 32), ends=(10, 32, 42), ticks=range(42)))
    assert read_frame_numbers(recording) == [*range(20), *range(32, 42)]
    assert "12 in episode_1" in recording.notes[0]


@pytest.mark.parametrize("seed", range(8))
def test_no_frame_is_assigned_to_two_episodes(seed, tmp_path):
    starts = np.random.default_rng(seed).integers(0, 50, 4).tolist()
    assigned_frames = []
    for episode, start in zip(read_recording(write_dataset(tmp_path, starts, range(60))).episodes, starts):
        try:
            frames = [decode_frame_number(frame) for frame in episode.cameras["cam"].read(range(ROW_COUNT))]
        except InputError:
            assert sum(start <= other < start + ROW_COUNT for other in starts) > 1
        else:
            assert frames == list(range(start, start + ROW_COUNT))
            assigned_frames += frames
    assert len(set(assigned_frames)) == len(assigned_frames)


def test_loosely_typed_metadata_is_coerced(tmp_path):
    def loosen_types(records):
        floats = [{key: float(value) for key, value in row.items() if key != "tasks"} for row in records]
        return [row | {"tasks": "wave", "length": None} for row in floats]

    info = {"fps": "30", "splits": {"test": "2:", "val": [1], "train": None}, "total_episodes": None}
    recording = read_recording(write_dataset(tmp_path, records=loosen_types, info=info, features={"state": None}))
    assert read_frame_numbers(recording) == list(range(30))
    expected = [("wave", split, 30) for split in (None, "validation", "test")]
    assert [(episode.task, episode.split, episode.fps) for episode in recording.episodes] == expected


def test_unlisted_episodes_null_videos_and_unrelated_tables_are_skipped_with_notes(tmp_path):
    write_dataset(tmp_path, records=lambda records: [records[0], records[2] | {"videos/cam/file_index": None}])
    pq.write_table(pa.table({"mean": [1.0]}), tmp_path / "data/chunk-000/file-stats.parquet")
    (tmp_path / "data/chunk-000/file-001.parquet").touch()
    recording = read_recording(tmp_path)
    assert [episode.id for episode in recording.episodes] == ["episode_0"]
    assert [note.rpartition(": ")[2] for note in recording.notes] == [
        "2.",
        "file-001.parquet, file-stats.parquet.",
        "1.",
    ]
    assert "no longer lists" in recording.notes[2]


def test_nested_columns_are_signals_and_missing_values_are_nan(tmp_path):
    columns = {
        "arms": np.arange(30 * 6.0).reshape(30, 2, 3).tolist(),
        "hand": [{"open": 0.5, "xy": [1.0, 2.0]}] * 30,
        "gaps": [[1.0, 2.0], None, [3.0]] * 10,
    }
    signals = read_recording(write_dataset(tmp_path, columns=columns)).episodes[0].signals()
    assert signals["arms"][1].tolist() == [6, 7, 8, 9, 10, 11]
    assert signals["hand.xy"][0].tolist() == [1, 2]
    np.testing.assert_array_equal(signals["gaps"][:3], [[1, 2], [np.nan, np.nan], [3, np.nan]])


def test_depth_is_never_a_camera(tmp_path):
    def encode_image_column(frames):
        for frame in frames:
            Image.fromarray(frame).save(buffer := io.BytesIO(), "PNG")
            yield {"bytes": buffer.getvalue(), "path": None}

    columns = {
        "range": list(encode_image_column(np.full((30, 8, 8), 900, np.uint16))),
        "rgb": list(encode_image_column(make_numbered_frames(range(30)))),
    }
    features = {name: {"dtype": "image"} for name in columns}
    features["flagged"] = {"dtype": "video", "info": {"video.is_depth_map": True}}
    recording = read_recording(
        write_dataset(tmp_path, cameras=("top_depth", "flagged"), columns=columns, features=features)
    )
    assert recording.cameras == ["rgb"] and recording.notes[0].endswith(": top_depth, flagged, range.")
    assert read_frame_numbers(recording, "rgb") == list(range(30))


def test_missing_video_error_names_the_expected_path(tmp_path):
    (write_dataset(tmp_path) / "videos").rename(tmp_path / "video")
    with pytest.raises(InputError, match="should be .*videos/cam/chunk-000/file-000.mp4"):
        read_recording(tmp_path)


@pytest.fixture
def list_downloaded_videos(tmp_path, monkeypatch):
    """Mock a Hub repository whose main branch differs from its tag. Return a function that lists downloaded videos."""
    cameras = ("images.top", "images.wrist")
    revisions = {
        None: write_dataset(tmp_path / "main", (0,), cameras=cameras),
        "v2.1": write_dataset(tmp_path / "tag", cameras=cameras),
    }

    def snapshot_download(name, repo_type, revision, allow_patterns, **_):
        assert (name, repo_type) == ("someone/waving", "dataset")
        if revision not in revisions:
            raise LocalEntryNotFoundError(revision)
        for file in revisions[revision].rglob("*.*"):
            name = file.relative_to(revisions[revision])
            if file.is_file() and any(fnmatch(name, pattern) for pattern in allow_patterns or ["*"]):
                (tmp_path / "snapshot" / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, tmp_path / "snapshot" / name)
        return tmp_path / "snapshot"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return lambda: [file.parent.parent.name for file in (tmp_path / "snapshot").rglob("*.mp4")]


def test_inspecting_a_hub_id_uses_its_tag_and_downloads_no_video(list_downloaded_videos, invoke_cli):
    report = json.loads(invoke_cli("inspect", "someone/waving", "--json")[1])
    assert (report["episodes"], report["cameras"], list_downloaded_videos()) == (3, ["images.top", "images.wrist"], [])


def test_only_requested_videos_are_downloaded(list_downloaded_videos):
    recording = open_recording("someone/waving", cameras=["wrist"])[1]
    assert list_downloaded_videos() == ["images.wrist"]
    assert read_frame_numbers(recording, "images.top") == list(range(30))
    assert sorted(list_downloaded_videos()) == ["images.top", "images.wrist"]


def test_recording_download_gets_the_videos_of_a_camera(list_downloaded_videos):
    open_recording("someone/waving")[1].download(["images.top"])
    assert list_downloaded_videos() == ["images.top"]
