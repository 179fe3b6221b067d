"""Cache keys, resumable encoding, and the detection of corrupt files before any episode is decoded."""

import re
import shutil

import numpy as np
import pytest

from experiments.runs.planner import Planner
from ioi_lightning.data.caches.latents import Encoding, LatentCache, Shard
from ioi_lightning.data.tracks import Track
from ioi_lightning.media.video import write_mp4
from ioi_lightning.recordings.recorded_source import RecordedSource
from tests.helpers import make_smoke_plan
from tests.recordings import samples
from tests.tiny_dataset import write_episodes


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:900])


def write_nan_joint(path):
    joints = samples.make_panda_joints(1)
    joints[7, 2] = np.nan
    np.savez(path, joints=joints, joint_names=samples.PANDA_JOINT_NAMES)


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("take3.mp4", truncate_file, "take3.mp4 is damaged or truncated"),
        (
            "take3.mp4",
            lambda path: write_mp4(path, samples.make_frames(3)[:15], 10),
            "take3.mp4 has 15 frames, but its joint rows need 20",
        ),
        (
            "take2.mp4",
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\noid"),
            "take2.mp4 is a Git LFS pointer",
        ),
        ("take1.npz", write_nan_joint, "take1.npz.*frame 7: panda_joint3 is NaN"),
        ("take1.npz", lambda path: np.savez(path, joints=np.array([{}])), "take1.npz.*pickled"),
    ],
)
def test_corrupt_file_is_reported_before_any_episode_is_decoded(tmp_path, name, corrupt, message, monkeypatch):
    corrupt(samples.write_plain_files(tmp_path) / name)
    monkeypatch.setattr(RecordedSource, "read_episode", lambda *_: pytest.fail("An episode was decoded."))
    plan = Planner()(make_smoke_plan().config.apply_overrides({"data.path": str(tmp_path), "data.mapping": "panda"}))
    assert re.search(message, " ".join(plan.notes))


def test_plan_id_changes_with_any_edit_but_not_with_the_path(tmp_path):
    data = samples.write_plain_files(tmp_path / "data")
    (data / "arm.urdf").write_text(
        '<robot name="r"><link name="a"/><link name="b"><visual><geometry>'
        '<box size="1 1 1"/></geometry></visual></link>'
        '<joint name="panda_joint1" type="continuous"><parent link="a"/><child link="b"/></joint></robot>'
    )
    (data / "ioi.yaml").write_text("robot: arm.urdf\nactions: [{joints: panda_joint1, units: radians, scale: 1}]")

    def get_plan_id(path=data):
        config = make_smoke_plan().config.apply_overrides({"data.path": str(path), "data.clip_stride": 4})
        return Planner()(config).id

    plan_ids = [get_plan_id()]
    assert get_plan_id(shutil.copytree(data, tmp_path / "moved")) == plan_ids[0]
    for name, old, new in (
        ("arm.urdf", "1 1 1", "1 1 2"),
        ("ioi.yaml", "scale: 1", "scale: 2"),
        ("take0.csv", "\n0.0", "\n0.1"),
    ):
        (data / name).write_text((data / name).read_text().replace(old, new))
        plan_ids.append(get_plan_id())
    write_mp4(data / "take0.mp4", samples.make_frames(1), 10)
    assert len({*plan_ids, get_plan_id()}) == 5


def test_interrupted_encoding_resumes_with_identical_latents(tmp_path):
    changes = {"data.path": str(write_episodes(tmp_path, range(8))), "data.clip_stride": 2}
    clip_index = make_smoke_plan(changes=changes).clip_index
    table = clip_index.get_clips("train").table
    batch_sizes = []

    def encode_training_split(key, failing_call=None):
        def encode(clips):
            batch_sizes.append(len(clips))
            if len(batch_sizes) == failing_call:
                raise OSError("No space left on device")
            return clips[:, :, 0, 0]

        latents = LatentCache(clip_index, "frames", Track(clip_index), Encoding(key, encode, (9, 3), np.float16))
        latents.prepare_split("train", Shard())
        return latents[table]

    expected = encode_training_split("uninterrupted")
    clip_count = sum(batch_sizes)
    batch_sizes.clear()
    with pytest.raises(OSError):
        encode_training_split("interrupted", failing_call=2)
    assert np.array_equal(encode_training_split("interrupted"), expected)
    assert sum(batch_sizes) == clip_count + batch_sizes[1]
    for (episode, clip_start), clip in zip(table, expected, strict=True):
        frames = np.stack(list(clip_index.source.read_episode(episode).frames))
        assert np.array_equal(clip, frames[clip_start : clip_start + 9, 0, 0])
