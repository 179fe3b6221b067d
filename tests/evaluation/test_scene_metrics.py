"""``psnr_robot``, ``psnr_scene`` and ``track_error``, on clips whose masks and motion are known."""

import cv2
import numpy as np
import pytest
import torch

from ioi_lightning.config.settings import SimSettings
from ioi_lightning.controls.rig import Rig
from ioi_lightning.evaluation.metric import Setup
from ioi_lightning.evaluation.scorer import Scorer
from ioi_lightning.evaluation.videos import score_videos
from ioi_lightning.render.camera import Calibration
from ioi_lightning.sim.simulated_source import SimulatedSource

FUTURE = np.arange(1, 9)


@pytest.fixture(scope="module")
def source():
    return SimulatedSource(SimSettings(textured=True), (64, 64), 1500)


@pytest.fixture(scope="module")
def clip(source):
    clip = source.read_episode(4).slice_frames(2, 11)
    return clip._replace(frames=np.stack(list(clip.frames)))


def score(name, frames, prediction, labels=None, setup=None, **fields):
    """Score ``prediction`` against ``frames``, of which the first is the history."""
    if labels is not None:
        fields |= {"labels": torch.tensor(labels[1:]), "history_labels": torch.tensor(labels[:1])}
    frames = torch.tensor(frames)
    return Scorer([name], setup or Setup())(frames[1:], torch.tensor(prediction), history=frames[:1], **fields)


def draw_sprites(robot_speed=2, object_speed=1, seed=0, frame_count=9):
    """Return frames and labels in which two textured squares move to the right, by these pixels per frame."""
    textures = np.random.default_rng(seed).integers(0, 256, (2, 4, 4, 3), np.uint8)
    frames = np.full((frame_count, 48, 64, 3), 100, np.uint8)
    labels = np.zeros(frames.shape[:3], np.uint8)
    for index in range(frame_count):
        for label, top, speed in ((1, 5, robot_speed), (2, 31, object_speed)):
            left = 8 + speed * index
            frames[index, top : top + 12, left : left + 12] = cv2.resize(textures[label - 1], (12, 12))
            labels[index, top : top + 12, left : left + 12] = label
    return frames, labels


def blur(frames, sigma):
    return np.stack([cv2.GaussianBlur(frame, (0, 0), sigma) for frame in frames])


def test_scene_psnr_ignores_the_robot_its_margin_and_the_background_that_it_uncovers():
    frames, labels = draw_sprites()
    frames[1:, 4, 20:30] = 0  # A calibration error of one pixel, above the robot's mask.
    frames[1:, 4] = np.where((labels[1:, 5] == 1)[..., None], frames[1:, 4], 100)
    prediction = frames[1:] ^ 8
    prediction[:, 24:] = frames[1:, 24:] ^ 2
    prediction[:, 24:, 32:] = 0  # The scene is static here.
    values = score("psnr", frames, prediction, labels)
    assert values["psnr_robot"] == pytest.approx(20 * np.log10(255 / 8), abs=1e-3)
    assert values["psnr_scene"] == pytest.approx(20 * np.log10(255 / 2), abs=1e-3)

    frames, labels = draw_sprites(object_speed=0)
    assert "psnr_scene" not in score("psnr", frames, frames[1:], labels)


@pytest.mark.slow
def test_the_robot_is_rendered_for_each_tile_and_each_pose_of_a_moving_camera(source, clip):
    intrinsics = np.broadcast_to(clip.calibration.intrinsics, (9, 2, 3, 3)).copy()
    intrinsics[:, 1, 0, 2] += np.arange(9) - 12
    camera = Calibration(intrinsics, np.broadcast_to(clip.calibration.camera_from_world, (9, 2, 4, 4)))
    # In the first pose the robot is at its commanded joints, so the simulator's labels are an independent answer.
    first = source.read_episode(4).slice_frames(0, 1)
    joints = first.joints.repeat(9, 0)
    mask = first.labels[0] == 1
    masks = np.stack([np.hstack([mask, np.roll(mask, index - 12, 1)]) for index in range(9)])
    frames = np.zeros((9, 64, 128, 3), np.uint8)
    frames[masks] = 200
    frames[1:, -4:, :4] = 50
    prediction = frames[1:] + np.where(masks[1:, ..., None], 10, 1).astype(np.uint8)
    fields = {"joints": joints[1:], "history_joints": joints[:1], "rig": Rig(source.embodiment, np.zeros((2, 3)))}
    setup = Setup(cache_true_features=True)

    def score_with(camera):
        cameras = {"camera": camera.rows(FUTURE), "history_camera": camera.rows(slice(1))}
        return score("psnr", frames, prediction, setup=setup, **fields, **cameras)

    values = score_with(camera)
    assert values["psnr_robot"] == pytest.approx(20 * np.log10(25.5), abs=0.5)
    assert values["psnr_scene"] == pytest.approx(20 * np.log10(255), abs=0.1)
    assert score_with(camera.rows(np.zeros(9, int)))["psnr_robot"] > values["psnr_robot"] + 0.5


@pytest.mark.parametrize("seed", range(3))
def test_track_error_separates_the_robot_from_the_scene(seed):
    frames, labels = draw_sprites(seed=seed)
    slow_robot = score("track_error", frames, draw_sprites(robot_speed=1, seed=seed)[0][1:], labels)
    assert slow_robot["track_error_robot"] == pytest.approx(FUTURE.mean(), abs=0.2)
    assert slow_robot["track_error_scene"] < 0.1
    fast_object = score("track_error", frames, draw_sprites(object_speed=3, seed=seed)[0][1:], labels)
    assert fast_object["track_error_scene"] == pytest.approx(2 * FUTURE.mean(), abs=0.4)
    assert fast_object["track_error_robot"] < 0.1


def test_track_error_does_not_apply_to_a_static_clip():
    frames, _ = draw_sprites(0, 0)
    assert score("track_error", frames, frames[1:]) == {}


@pytest.mark.parametrize("scale", [1, 4])
def test_track_error_equals_a_known_shift_in_the_pixels_of_the_frame(clip, scale):
    frames = clip.frames.repeat(scale, 1).repeat(scale, 2)
    for shift in (0, scale, 3 * scale):
        actual = score("track_error", frames, np.roll(frames[1:], shift, 2))
        assert actual == {"track_error": pytest.approx(shift, rel=0.1)}


def test_track_error_grows_with_a_delay_and_is_higher_for_a_frozen_blurred_or_erased_robot(clip):
    def compute_error(prediction):
        return score("track_error", clip.frames, prediction)["track_error"]

    delayed = [clip.frames[(FUTURE - delay).clip(0)] for delay in (1, 2, 4, 8)]
    errors = [compute_error(prediction) for prediction in delayed]
    assert (np.diff([0, *errors]) > 0.2).all()
    masks = (clip.labels == 1).astype(np.uint8)
    erased = np.stack([cv2.inpaint(frame, mask, 3, cv2.INPAINT_TELEA) for frame, mask in zip(clip.frames, masks)])
    assert compute_error(erased[1:]) > errors[-1]
    assert compute_error(np.zeros_like(delayed[0])) > errors[-1]
    assert compute_error(blur(clip.frames[1:], 2)) > errors[1]
    assert compute_error(blur(delayed[1], 1)) > errors[1]


def test_track_error_scores_video_files_that_are_longer_than_a_segment(tmp_path):
    frames, _ = draw_sprites(1, 1, frame_count=36)
    frames = np.concatenate([frames[:1].repeat(20, 0), frames])
    np.save(tmp_path / "truth.npy", frames)
    np.save(tmp_path / "prediction.npy", np.roll(frames, 2, 1))
    scores = score_videos(tmp_path / "truth.npy", tmp_path / "prediction.npy", ["track_error"])
    assert scores.values == {"track_error": pytest.approx(2, abs=0.1)}
