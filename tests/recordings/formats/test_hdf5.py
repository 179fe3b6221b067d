"""The channel order of encoded images in HDF5 files, and signals outside ``obs``."""

import io

import h5py
import numpy as np
import pytest
from PIL import Image

from ioi_lightning.recordings.formats import open_recording
from tests.recordings.lerobot_samples import open_source
from tests.recordings.samples import make_frames, make_panda_joints, write_hdf5_demos

MAPPING = {
    "robot": "panda",
    "actions": [{"read": "observations/qpos", "joints": "panda_joint1..7", "units": "radians"}],
}


def encode_png(frame):
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG")
    return np.frombuffer(buffer.getvalue().ljust(400, b"\0"), np.uint8)


@pytest.mark.parametrize(
    ("writer_key", "is_bgr", "channel_order", "note"),
    [
        (None, False, None, "add 'channel_order: bgr'"),
        ("compress_len", True, None, "Red and blue were exchanged"),
        ("observations/left_arm_dim", True, None, "Red and blue were exchanged"),
        (None, True, "bgr", None),
        ("compress_len", False, "rgb", None),
        ("compress_len", True, "bgr", None),
    ],
)
def test_channels_are_exchanged_for_known_writers_or_on_request(tmp_path, writer_key, is_bgr, channel_order, note):
    frames = make_frames(1)
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["observations/qpos"] = make_panda_joints(1)[:, :7]
        file["observations/images/top"] = [encode_png(frame[..., ::-1] if is_bgr else frame) for frame in frames]
        if writer_key:
            file[writer_key] = [6]
    source = open_source(tmp_path, MAPPING | {"channel_order": channel_order})
    np.testing.assert_array_equal(list(source.read_episode(0).frames), frames)
    assert note in source.notes[0] if note else "channel_order" not in str(source.notes)


def test_arrays_outside_obs_are_signals_if_they_have_one_row_per_frame(tmp_path):
    joints = make_panda_joints(0)
    with h5py.File(write_hdf5_demos(tmp_path, libero=False) / "lift_demo.hdf5", "a") as file:
        file["data/demo_0/states/articulation/robot/joint_position"] = joints
        file["data/demo_0/initial_state/articulation/robot/joint_position"] = joints[:1]
    signals = open_recording(str(tmp_path))[1].episodes[0].signals()
    assert [name for name in signals if not name.startswith("obs/")] == ["states/articulation/robot/joint_position"]
    np.testing.assert_array_equal(signals["states/articulation/robot/joint_position"], joints)
