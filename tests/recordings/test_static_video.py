"""Detection of black and frozen video."""

import numpy as np
import pytest
from PIL import Image

from ioi_lightning.recordings.episode import Footage
from ioi_lightning.recordings.formats import open_recording
from ioi_lightning.recordings.static_video import StaticSegment, find_static_segments, is_robot_moving
from ioi_lightning.robot.embodiment import Embodiment
from tests.recordings.samples import make_panda_joints, write_video

FRAME_COUNT = 61


def render_scene(object_size=24, brightness=1.0, sensor_noise=0.0, visible_frames=range(FRAME_COUNT)):
    """Return frames of a white square that crosses a textured background."""
    generator = np.random.default_rng(0)
    texture = Image.fromarray(generator.integers(0, 180, (24, 40, 3), np.uint8)).resize((160, 96))
    frames = np.tile(np.asarray(texture, float), (FRAME_COUNT, 1, 1, 1))
    for index in visible_frames:
        frames[index, 40 : 40 + object_size, 2 * index : 2 * index + object_size] = 255
    frames = brightness * frames + generator.normal(0, sensor_noise, frames.shape)
    return frames.clip(0, 255).astype(np.uint8)


def find_segments_after_encoding(frames, directory, **options):
    write_video(directory / "video.mp4", frames, options={"preset": "veryfast"} | options)
    return find_static_segments(Footage.in_video(directory / "video.mp4", FRAME_COUNT), FRAME_COUNT)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"crf": "18"}, {"crf": "30", "g": "2"}, {"crf": "30", "g": "12"}], ids=str)
@pytest.mark.parametrize(("first", "last"), [(0, 60), (25, 60), (20, 45)])
def test_frozen_segment_is_found_under_compression_noise(first, last, options, tmp_path):
    frames = render_scene()
    frames[first : last + 1] = frames[first]
    segments = find_segments_after_encoding(frames, tmp_path, **options)
    assert segments
    assert first <= segments[0].first < segments[-1].last <= last


def test_noisy_black_video_is_found(tmp_path):
    frames = render_scene(brightness=0, sensor_noise=2)
    assert find_segments_after_encoding(frames, tmp_path) == [StaticSegment(0, 60, is_black=True)]


@pytest.mark.parametrize(
    "scene",
    [{"object_size": 4}, {"object_size": 8, "brightness": 0.07}, {"sensor_noise": 6, "visible_frames": range(20, 41)}],
    ids=["small robot", "dark scene", "robot out of view"],
)
def test_working_camera_is_not_reported(scene, tmp_path):
    assert find_segments_after_encoding(render_scene(**scene), tmp_path, crf="18") == []


def test_real_camera_that_rarely_sees_the_robot_is_not_reported(public_data):
    _, recording = open_recording(str(public_data / "so101_two_arms"))
    episode = recording.episodes[2]
    assert find_static_segments(episode.cameras["observation.images.top"], episode.length) == []


def test_pause_is_not_motion(panda):
    embodiment = Embodiment(panda, panda.joint_names, {})
    joints = make_panda_joints(3)
    joints[10:] = joints[10]
    assert is_robot_moving(StaticSegment(0, 10, is_black=False), "front", embodiment, joints)
    assert not is_robot_moving(StaticSegment(9, 19, is_black=False), "front", embodiment, joints)
