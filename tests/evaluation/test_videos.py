"""``score_videos`` pairs videos and their frames, and scores long videos in chunks."""

import numpy as np
import pytest
from PIL import Image

from ioi_lightning import InputError
from ioi_lightning.evaluation import videos
from tests.recordings.samples import make_numbered_frames, write_video

FRAMES = make_numbered_frames(range(12))


def write_images(directory, frames=FRAMES, numbers=range(12), template="{}.png"):
    directory.mkdir(parents=True, exist_ok=True)
    for number, frame in zip(numbers, frames):
        Image.fromarray(frame).save(directory / template.format(number))


def score_psnr(directory, truth="truth", prediction="prediction", **options):
    return videos.score_videos(directory / truth, directory / prediction, ["psnr"], **options)


def test_image_sequences_take_precedence_over_a_preview_video(tmp_path):
    for root_name, frames in (("truth", FRAMES), ("prediction", 255 - FRAMES)):
        write_images(tmp_path / root_name / "a", frames)
        write_images(tmp_path / root_name / "b", frames[:, :8])
        write_images(tmp_path / root_name / "b", template="grid.png")
        write_video(tmp_path / root_name / "preview.mp4", FRAMES)
    scores = score_psnr(tmp_path)
    assert (scores.values["psnr"], scores.video_count, scores.frame_count) == (0, 2, 24)
    assert "grid.png" in scores.notes[0] and "preview.mp4" in scores.notes[1]


def test_images_are_paired_by_frame_number(tmp_path):
    write_images(tmp_path / "truth")
    write_images(tmp_path / "prediction", template="frame_{:04}.bmp")
    assert score_psnr(tmp_path).values["psnr"] == 100
    write_images(tmp_path / "gap", numbers=[*range(5), *range(6, 13)])
    with pytest.raises(InputError, match=r"truth has the frame\(s\) 5, which .*gap lacks"):
        score_psnr(tmp_path, prediction="gap")
    write_video(tmp_path / "a.mp4", FRAMES)
    with pytest.raises(InputError, match="gap after frame 4"):
        score_psnr(tmp_path, "a.mp4", "gap")


def test_videos_are_paired_by_timestamp(tmp_path):
    write_video(tmp_path / "fast.mp4", FRAMES, 60)
    write_video(tmp_path / "slow.mp4", FRAMES[::2], 30)
    write_video(tmp_path / "labelled.mp4", FRAMES, 8)
    write_video(tmp_path / "dropped.mp4", FRAMES, 60, [*range(5), *range(6, 13)])
    write_video(tmp_path / "short.mp4", FRAMES[:-1], 60)
    for name, frame_count in (("slow.mp4", 6), ("labelled.mp4", 12)):
        scores = score_psnr(tmp_path, "fast.mp4", name)
        assert (
            scores.values["psnr"] > 30
            and scores.frame_count == frame_count
            and "60 frames per second" in scores.notes[0]
        )
    for name, message in (("dropped.mp4", "From frame 5 on"), ("short.mp4", "ends after 11 frames")):
        with pytest.raises(InputError, match=message):
            score_psnr(tmp_path, "fast.mp4", name)


def test_size_change_within_a_video_raises(tmp_path):
    for root_name in ("truth", "prediction"):
        write_images(tmp_path / root_name, [*FRAMES[:3], FRAMES[3, :8]])
    with pytest.raises(InputError, match=r"changes size from \(16, 64\) to \(8, 64\) at frame 3"):
        score_psnr(tmp_path)


def test_scoring_in_chunks_gives_the_mean_over_all_frames(tmp_path, monkeypatch):
    truth, predicted = np.random.default_rng(0).integers(0, 256, (2, 12, 16, 16, 3), np.uint8)
    predicted[-1] = truth[-1] ^ 1
    np.save(tmp_path / "a.npy", truth)
    np.save(tmp_path / "b.npy", predicted.transpose(0, 3, 1, 2) / 255)
    monkeypatch.setattr(videos, "_MAX_CHUNK_PIXELS", 5 * 16 * 16)
    frame_mse = np.square(truth / 255 - predicted / 255).mean((1, 2, 3))
    assert score_psnr(tmp_path, "a.npy", "b.npy", skip=1).values["psnr"] == pytest.approx(
        np.mean(-10 * np.log10(frame_mse[1:]))
    )


def test_needs_of_a_custom_metric_are_enforced(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", FRAMES)
    monkeypatch.setattr(videos, "_MAX_CHUNK_PIXELS", 5 * 16 * 64)

    def score_with_needs(needs):
        (tmp_path / "length.py").write_text(
            "from ioi_lightning.evaluation.metric import Needs\n"
            f"BETTER = 'higher'\nNEEDS = Needs({needs})\nbuild = lambda setup: lambda pair: len(pair.truth)"
        )
        return videos.score_videos(tmp_path / "a.npy", tmp_path / "a.npy", [str(tmp_path / "length.py")]).values

    assert score_with_needs("whole_clip=True") == {"length": 12}
    for needs, message in (("", "whole_clip=True"), ("camera=True", "a model"), ("several_clips=True", "two videos")):
        with pytest.raises(InputError, match=message):
            score_with_needs(needs)
