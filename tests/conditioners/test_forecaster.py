"""The keypoint detector and the grasp forecaster of ``hand_window``."""

import numpy as np
import pytest
import torch

from conditioners._forecaster import extract_examples, train_forecaster
from conditioners._keypoints import detect_keypoints
from ioi_lightning.conditioner import Episode

RED = (220, 30, 30)
STRIDE = 4


def make_grasp_episode(column, grasp_offset):
    """The end effector descends until frame 4 and then rises. It lifts the square if abs(grasp_offset) <= 1 pixel."""
    end_effector_rows = np.interp(np.arange(9), [0, 4, 8], [14, 24, 14])
    frames = np.full((9, 32, 32, 3), 110, np.uint8)
    for index, frame in enumerate(frames):
        row = round(end_effector_rows[index]) if index > 4 and abs(grasp_offset) <= 1 else 24
        frame[row - 2 : row + 2, column - 2 : column + 2] = RED
    vectors = torch.zeros(9, 12)
    vectors[:, 0] = (column + grasp_offset) / 16 - 1
    vectors[:, 1] = torch.from_numpy(end_effector_rows / 16 - 1)
    return Episode(frames, np.zeros((9, 0)), vectors=vectors)


def test_keypoint_is_the_color_centroid_on_an_unsaturated_background():
    generator = np.random.default_rng(0)
    for _ in range(20):
        top, left = generator.integers(0, 43), generator.integers(0, 58)
        frame = generator.integers(90, 140, (48, 64, 3), np.uint8)
        frame[top : top + 5, left : left + 6] = RED
        red, green, blue = detect_keypoints(torch.from_numpy(frame))
        expected_size = np.sqrt(5 * 6 / (0.01 * 48 * 64))
        np.testing.assert_allclose(red, [(left + 3) / 32 - 1, (top + 2.5) / 24 - 1, expected_size], atol=1e-3)
        assert green[2] == blue[2] == 0


@pytest.mark.slow
def test_forecaster_predicts_grasp_success_at_an_unseen_position():
    torch.manual_seed(0)
    grasp_offsets = range(-3, 4)
    episodes = [make_grasp_episode(column, offset) for column in range(8, 25, 2) for offset in grasp_offsets]
    forecaster = train_forecaster(episodes * 20, STRIDE)
    for offset in grasp_offsets:
        keypoints, trajectories = extract_examples(make_grasp_episode(15, offset), STRIDE)
        mixture = forecaster(keypoints[:, :2], trajectories[:, : 1 + STRIDE]).mixture
        following_logit = mixture[0, 0, 1, 0]  # Of the red keypoint, in the second latent frame.
        assert (following_logit > 0) == (abs(offset) <= 1)
