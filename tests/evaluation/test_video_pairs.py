"""Pairing the frames of GIFs that hold a frame."""

import numpy as np
import pytest
from PIL import Image

from ioi_lightning import InputError
from ioi_lightning.evaluation.video_pairs import pair_videos
from tests.recordings.samples import decode_frame_number, make_numbered_frames, write_video

MOVING = list(range(1, 13))
STALLED = [1, 2, 3, *[4] * 7, 11, 12]


def write_frames(path, numbers, duration=100):
    frames = make_numbered_frames(numbers)
    if path.suffix == ".npy":
        np.save(path, frames)
    elif path.suffix == ".mp4":
        write_video(path, frames, fps=round(1000 / duration))
    else:
        first, *others = map(Image.fromarray, frames)
        first.save(path, save_all=True, append_images=others, duration=duration)
    return path


@pytest.mark.parametrize(
    ("suffix", "duration", "true_numbers", "predicted_numbers"),
    [
        (".gif", 100, MOVING, STALLED),
        (".gif", 100, STALLED[::-1], STALLED),
        (".gif", 100, MOVING, [1] * 12),
        (".gif", 100, MOVING, sorted(MOVING[::2] * 2)),
        (".gif", 33, MOVING, [1, *[2] * 10, 3]),
        (".npy", 33, MOVING, [1, *[2] * 10, 3]),
        (".npy", 50, MOVING, [1, 1, 2, 2, 2, *[3] * 7]),
        (".mp4", 100, MOVING, STALLED),
        (".mp4", 100, MOVING, [1] * 12),
        (".npy", [100] * 11 + [2000], MOVING, MOVING),
    ],
)
def test_held_frames_are_repeated(tmp_path, suffix, duration, true_numbers, predicted_numbers):
    truth = write_frames(tmp_path / f"truth{suffix}", true_numbers, duration)
    prediction = write_frames(tmp_path / "prediction.gif", predicted_numbers, duration)
    notes = []
    (pair,) = pair_videos(truth, prediction, notes)
    actual = [tuple(map(decode_frame_number, frames)) for frames in pair.read_frames(0)]
    assert actual == list(zip(true_numbers, predicted_numbers))
    assert not notes


@pytest.mark.parametrize("suffix", [".gif", ".npy"])
@pytest.mark.parametrize("numbers", [MOVING[:6], STALLED[:-1]])
def test_shorter_gif_is_not_stretched(tmp_path, suffix, numbers):
    with pytest.raises(InputError, match=f"ends after {len(numbers)} frames"):
        pair_videos(
            write_frames(tmp_path / f"truth{suffix}", MOVING), write_frames(tmp_path / "short.gif", numbers), []
        )


def test_animated_png_is_not_scored_as_one_frame(tmp_path):
    path = write_frames(tmp_path / "truth.png", MOVING)
    with pytest.raises(InputError, match="is an animation"):
        next(pair_videos(path, path, [])[0].read_frames(0))
