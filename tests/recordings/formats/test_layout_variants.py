"""Layout variants of published datasets, and the diagnosis of unsupported formats."""

import errno
import io
import json

import h5py
import numpy as np
import pytest
from PIL import Image

from ioi_lightning import InputError
from ioi_lightning.recordings.formats import open_recording
from tests.recordings import samples

FRAMES = samples.make_numbered_frames(range(12))
JOINTS = np.arange(12 * 7.0).reshape(12, 7)


def read_recording(root):
    return open_recording(str(root))[1]


def read_all_frames(episode, camera):
    episode.cameras[camera].validate()
    return np.array(list(episode.cameras[camera].read(range(episode.length))))


def write_hdf5(path, datasets, **attributes):
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file.require_group("data").attrs.update(attributes)


def test_aloha_reads_raw_and_jpeg_frames_and_skips_depth_and_other_files(tmp_path):
    color_frames = samples.make_frames(1, length=12)
    padded = np.zeros((12, 2000), np.uint8)
    for row, frame in zip(padded, color_frames):  # OpenCV encodes its input as BGR.
        Image.fromarray(frame[..., ::-1]).save(buffer := io.BytesIO(), "JPEG")
        row[: buffer.tell()] = np.frombuffer(buffer.getvalue(), np.uint8)
    images = {"top": FRAMES, "wrist": padded, "range": np.ones((12, 16, 16), np.uint16)}
    datasets = {f"observations/images/{name}": values for name, values in images.items()}
    write_hdf5(
        tmp_path / "episode_0.hdf5", datasets | {"observations/qpos": JOINTS, "action": -JOINTS, "compress_len": [1]}
    )
    write_hdf5(tmp_path / "a_model.h5", {"weights": [1.0]})
    (tmp_path / "episode_1.hdf5").touch()
    recording = read_recording(tmp_path)
    (episode,) = recording.episodes
    assert (recording.format, recording.cameras) == ("aloha", ["top", "wrist"])
    assert "a_model.h5, episode_1.hdf5" in recording.notes[0] and "images/range" in recording.notes[1]
    assert np.array_equal(read_all_frames(episode, "top"), FRAMES)
    np.testing.assert_allclose(read_all_frames(episode, "wrist"), color_frames, atol=3)
    assert {name: values[1, 0] for name, values in episode.signals().items()} == {"observations/qpos": 7, "action": -7}


@pytest.mark.parametrize(("convention", "y_step"), [(None, -1), (np.bytes_("opengl"), -1), ("opencv", 1)])
def test_libero_is_upright_with_or_without_an_image_convention(convention, y_step, tmp_path):
    upright = samples.make_frames(0, length=12)
    upright[:, :4] = 255
    observations = {
        "agentview_rgb": (upright[:, ::y_step] / 255).transpose(0, 3, 1, 2),
        "agentview_depth": np.ones((12, 16, 16, 1), np.float32),
        "joint_states": JOINTS,
        "info/pose": np.ones((12, 4, 4)),
        "label": "text",
    }
    attributes = {"env_args": "null"} | ({"macros_image_convention": convention} if convention else {})
    write_hdf5(
        tmp_path / "a.hdf5", {f"data/demo_0/obs/{name}": values for name, values in observations.items()}, **attributes
    )
    recording = read_recording(tmp_path)
    assert recording.cameras == ["agentview_rgb"]
    assert np.array_equal(read_all_frames(recording.episodes[0], "agentview_rgb"), upright)
    assert sorted(recording.episodes[0].signals()) == ["obs/info/pose", "obs/joint_states"]
    assert any("orientation" in note for note in recording.notes) == (convention is None)


def test_robotwin_reads_key_variants_and_unifies_camera_names_across_layouts(tmp_path):
    samples.write_robotwin(tmp_path / "b", 2026)
    first_file, second_file, *_ = sorted(tmp_path.rglob("episode?.hdf5"))
    for path in (first_file, second_file):
        with h5py.File(path, "a") as file:
            del file["instructions"]
            file["instructions"] = ["Tap it", "Press it"]
            file.move("vision/cam_head/extrinsics_matrix", "vision/cam_head/extrinsic_matrix")
            if path == second_file:
                file["instruction"] = "Ring"
                file["additional_info/frequency"] = 10
    recording = read_recording(tmp_path)
    assert [(episode.instruction, episode.fps) for episode in recording.episodes[:3]] == [
        ("Tap it", None),
        ("Ring", 25),
        ("Ring it", None),
    ]
    assert np.allclose(recording.episodes[0].cameras["cam_head"].calibration()[1], samples.HEAD_EXTRINSICS)
    assert recording.resolve_camera_name("head_camera") == recording.resolve_camera_name("cam_head") == "cam_head"
    samples.write_robotwin(tmp_path / "a", 2025)
    mixed_recording = read_recording(tmp_path)
    assert mixed_recording.resolve_camera_name("cam_head") == "head_camera"
    assert len(mixed_recording.episodes) == 8 and all(
        "head_camera" in episode.cameras for episode in mixed_recording.episodes
    )


def test_hdf5_is_read_without_file_locking(tmp_path, monkeypatch):
    samples.write_hdf5_demos(tmp_path, libero=True)
    original_file_class = h5py.File

    def open_without_lock_support(*args, locking=True, **kwargs):
        if locking:
            raise OSError(errno.ENOLCK, "unable to lock file")
        return original_file_class(*args, locking=locking, **kwargs)

    monkeypatch.setattr(h5py, "File", open_without_lock_support)
    assert len(read_recording(tmp_path).episodes) == samples.EPISODE_COUNT


def test_bridge_annotations_are_read_with_loosely_typed_metadata(tmp_path):
    samples.write_video(tmp_path / "videos/0/rgb.mp4", FRAMES, 5)
    content = {
        "texts": "sweep",
        "videos": ["videos/0/rgb.mp4"],
        "state": JOINTS.tolist(),
        "action": JOINTS[1:].tolist(),
    }
    (tmp_path / "annotation/val").mkdir(parents=True)
    (tmp_path / "annotation/val/0.json").write_text(json.dumps(content | {"success": None}))
    (tmp_path / "annotation/stats.json").write_text("[1]")
    recording = read_recording(tmp_path)
    (episode,) = recording.episodes
    assert (recording.format, episode.instruction, episode.split, episode.fps) == ("bridge", "sweep", "validation", 5)
    assert np.array_equal(episode.signals()["state"], JOINTS) and len(episode.signals()["action"]) == 12
    assert [samples.decode_frame_number(frame) for frame in read_all_frames(episode, "rgb")] == list(range(12))
    assert "stats.json" in recording.notes[0]


@pytest.mark.parametrize(
    ("table", "cameras"),
    [
        ("ep/joints.csv", {"left": "ep/left/{}.png", "images/right": "ep/images/right/frame_{:03}.png"}),
        ("ep/joints.csv", {"camera": "ep/{}.png"}),
        ("ep/joints.csv", {"cam0": "ep/{}_cam0.png", "cam1": "ep/{}_cam1.png"}),
        ("ep.csv", {"camera": "ep/t{}.5.bmp"}),
    ],
)
def test_image_sequences_are_cameras(table, cameras, tmp_path):
    names = {pattern.format(row): frame for pattern in cameras.values() for row, frame in enumerate(FRAMES)}
    names |= {f"ep/depth/{row}.png": np.ones((8, 8), np.uint16) for row in range(12)}
    for name, frame in (names | {"ep/plots/loss1.png": FRAMES[0], "ep/preview.png": FRAMES[0]}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(tmp_path / name)
    np.savetxt(tmp_path / table, JOINTS[:, :2], delimiter=",", header="a,b")
    (tmp_path / "notes.csv").touch()
    recording = read_recording(tmp_path)
    assert set(recording.cameras) == set(cameras)
    for camera, pattern in cameras.items():
        assert np.array_equal(read_all_frames(recording.episodes[0], camera), FRAMES)
        assert tmp_path / pattern.format(7) in recording.episodes[0].cameras[camera].files
    (tmp_path / pattern.format(7)).unlink()
    with pytest.raises(InputError, match="has 11 frames, but .* 12"):
        read_all_frames(read_recording(tmp_path).episodes[0], camera)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["1.0.0/toy-train.tfrecord-00000-of-00001"], "RLDS.*convert"),
        (["a/meta/info.json", "more/b/meta/info.json"], "directory of datasets: .*/a, .*/more/b"),
        (["run.mcap"], "ROS bags"),
        (["push.zarr/data/img/0.0.0"], "Zarr"),
        (["data.tar.gz"], "Extract it"),
        (["a.mp4", "b.mp4"], "its files: 2 .mp4"),
        (["a.hdf5"], "a.hdf5 is damaged"),
    ],
)
def test_unsupported_data_is_identified_with_a_hint(files, message, tmp_path):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=message):
        read_recording(tmp_path)


def test_pickles_plots_and_text_tables_beside_plain_files_are_skipped(tmp_path):
    samples.write_video(tmp_path / "ep/top.mp4", FRAMES)
    np.savez(tmp_path / "ep/log.npz", joints=JOINTS, info=np.array({"who": "me"}))
    (tmp_path / "ep/notes.csv").write_text("who,when\nme,today")
    (tmp_path / "plots").mkdir()
    np.savetxt(tmp_path / "plots/loss.csv", JOINTS[:, 0], header="loss")
    for number in (1, 2):
        Image.fromarray(FRAMES[0]).save(tmp_path / f"plots/figure{number}.png")
    recording = read_recording(tmp_path)
    assert [(episode.id, list(episode.signals())) for episode in recording.episodes] == [("ep/log", ["joints"])]
    assert recording.notes[0].endswith(": ep/notes.csv, plots/loss.csv, plots (2 images).")


def test_hdf5_in_an_unknown_layout_is_described(tmp_path):
    write_hdf5(tmp_path / "a.h5", {"traj_0/obs/qpos": JOINTS})
    with pytest.raises(InputError, match="It contains: traj_0/obs/qpos"):
        read_recording(tmp_path)
