"""Frame-accurate video decoding, and the conversion of images and arrays to RGB frames."""

import io

import numpy as np
import pytest
from PIL import Image

from ioi_lightning import InputError
from ioi_lightning.media import image_decoding, video
from tests.recordings.samples import decode_frame_number, make_numbered_frames, write_video

FRAMES = np.random.default_rng(0).integers(0, 256, (2, 6, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"g": "7", "bf": "3"}),
        ("a.mp4", "libx264", {"x264-params": "keyint=6:open-gop=1:bframes=3:b-adapt=0"}),
        ("a.mkv", "libx264", {"g": "5"}),
        ("a.avi", "libx264", {"g": "7", "bf": "3"}),
        ("a.avi", "mpeg4", {"g": "7", "b": "2M"}),
        ("a.mov", "mpeg4", {"g": "7", "bf": "2", "b": "2M"}),
    ],
)
def test_any_frame_can_be_read_by_index_at_a_variable_frame_rate(name, codec, options, tmp_path):
    ticks = np.cumsum(np.random.default_rng(0).integers(1, 5, 24))
    write_video(file := tmp_path / name, make_numbered_frames(range(24)), 30, ticks, codec, options)
    assert [decode_frame_number(frame) for frame in video.read_frames(file)] == list(range(24))
    for index in range(24):
        assert [decode_frame_number(frame) for frame in video.read_frames(file, range(index, index + 1))] == [index]
    assert [decode_frame_number(frame) for frame in video.read_frames(file, [9, 9, 20])] == [9, 9, 20]


def test_non_utf8_metadata_is_ignored(tmp_path):
    write_video(file := tmp_path / "a.avi", make_numbered_frames(range(3)), codec="mpeg4", options={"b": "2M"})
    assert b"Lavf" in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(b"Lavf", "Café".encode("latin-1")))
    assert [decode_frame_number(frame) for frame in video.read_frames(file)] == [0, 1, 2]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_display_matrix_is_applied_as_in_ffmpeg(quarter_turns, mirrored, tmp_path):
    stored_frames = np.zeros((1, 32, 48, 3), np.uint8)
    stored_frames[:, :16, :16] = 255
    write_video(tmp_path / "a.mp4", stored_frames, display=(90 * quarter_turns, mirrored))
    # FFmpeg defines the matrix as a counterclockwise rotation, followed by the flip.
    expected = np.rot90(stored_frames[0], quarter_turns)[:, :: -1 if mirrored else 1]
    (frame,) = video.read_frames(tmp_path / "a.mp4")
    assert np.array_equal(frame > 127, expected > 127)


def test_only_a_truncated_file_is_reported_as_truncated(tmp_path):
    write_video(file := tmp_path / "a.mp4", make_numbered_frames(range(30)), container={"movflags": "faststart"})
    with pytest.raises(InputError, match="has 30 frames, but 31 are needed"):
        list(video.read_frames(file, range(31)))
    file.write_bytes(file.read_bytes()[:-150])
    with pytest.raises(InputError, match="truncated"):
        list(video.read_frames(file))


def test_video_trimmed_by_an_edit_list_is_not_truncated(tmp_path):
    write_video(file := tmp_path / "a.mp4", make_numbered_frames(range(60)), options={"g": "5"})
    content = bytearray(file.read_bytes())
    duration_offset = content.index(b"elst") + 12
    duration_field = slice(duration_offset, duration_offset + 4)
    content[duration_field] = (int.from_bytes(content[duration_field]) // 4).to_bytes(4)
    file.write_bytes(content)
    assert [decode_frame_number(frame) for frame in video.read_frames(file)] == list(range(15))


ARRAY_VARIANTS = {
    "0 to 1": FRAMES / 255,
    "-1 to 1": (FRAMES / 127.5 - 1).astype(np.float32),
    "0 to 255": FRAMES.astype(np.float16),
    "16 bits": FRAMES.astype(np.uint16) * 257,
    "wide integers": FRAMES.astype(np.int64),
    "channels first": FRAMES.transpose(0, 3, 1, 2),
    "alpha": np.concatenate([FRAMES, np.full((2, 6, 8, 1), 255, np.uint8)], 3),
}


@pytest.mark.parametrize("name", ARRAY_VARIANTS)
def test_array_frames_are_independent_of_dtype_range_and_layout(name):
    assert np.array_equal(list(image_decoding.read_array_frames(ARRAY_VARIANTS[name], range(2), "x")), FRAMES)


def test_dark_frame_is_not_rescaled_and_an_unknown_range_raises():
    frames = np.stack([np.ones((6, 8, 3)), FRAMES[0]])
    assert next(image_decoding.read_array_frames(frames, range(1), "x")).max() == 1
    with pytest.raises(InputError, match="pixels from -2.* to 2"):
        list(image_decoding.read_array_frames(FRAMES / 60 - 2, range(1), "x"))


def test_decode_image_scales_16_bit_values_and_applies_exif_orientation():
    Image.fromarray(FRAMES[0, ..., 0].astype(np.uint16) * 257).save(high_depth_png := io.BytesIO(), "PNG")
    assert np.array_equal(
        np.asarray(image_decoding.decode_image(high_depth_png.getvalue(), "x"))[..., 2], FRAMES[0, ..., 0]
    )
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: rotate 90 degrees clockwise.
    Image.fromarray(FRAMES[0]).save(rotated_png := io.BytesIO(), "PNG", exif=exif)
    assert np.array_equal(image_decoding.decode_image(rotated_png.getvalue(), "x"), np.rot90(FRAMES[0], -1))
