"""Pairs reference and predicted videos by name, and their frames by index, number or timestamp."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.evaluation.video_sources import VideoSource, find_videos
from ioi_lightning.media.held_frames import count_repeats, find_frame_periods, has_uniform_durations
from ioi_lightning.media.timestamps import are_aligned, estimate_period, find_nearest_indices

_MAX_RATE_NOTES = 3


@dataclass(frozen=True)
class VideoPair:
    """Two videos, and the indices of their corresponding frames."""

    truth: VideoSource
    prediction: VideoSource
    true_indices: Sequence[int]
    predicted_indices: Sequence[int]

    @property
    def frame_count(self) -> int:
        """The number of corresponding frames."""
        return len(self.true_indices)

    def read_frames(self, skip: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (true, predicted) uint8 frames (H, W, 3) after the first ``skip``. All must have the same size."""
        true_frames = self.truth.read_frames(self.true_indices[skip:])
        predicted_frames = self.prediction.read_frames(self.predicted_indices[skip:])
        first_size = None
        for index, (true_frame, predicted_frame) in enumerate(zip(true_frames, predicted_frames), skip):
            size = true_frame.shape[:2]
            first_size = first_size or size
            if size != predicted_frame.shape[:2]:
                raise InputError(
                    f"Frame {index} has size {size} in {self.truth.path}, but {predicted_frame.shape[:2]} in "
                    f"{self.prediction.path}. Resize one."
                )
            if size != first_size:
                raise InputError(
                    f"{self.truth.path} changes size from {first_size} to {size} at frame {index}. Use one frame size "
                    "per video, and one directory per video."
                )
            yield true_frame, predicted_frame


def pair_videos(reference: Path, prediction: Path, notes: list[str]) -> list[VideoPair]:
    """Pair the videos at two paths by name, or regardless of name if each path has one video.

    Skipped files and assumptions about frame rates are appended to ``notes``.
    """
    references = find_videos(reference, notes)
    predictions = find_videos(prediction, notes)
    if len(references) == len(predictions) == 1:
        predictions = dict(zip(references, predictions.values()))
    if unmatched := sorted(references.keys() ^ predictions.keys()):
        raise InputError(
            f"{reference} and {prediction} must contain the same names. Only one has: {format_list(unmatched, 5)}."
        )
    rate_notes: list[str] = []
    pairs = [_pair_frames(references[name], predictions[name], rate_notes) for name in references]
    notes += rate_notes[:_MAX_RATE_NOTES]
    if len(rate_notes) > _MAX_RATE_NOTES:
        notes.append(f"The frame rates differ in {len(rate_notes) - _MAX_RATE_NOTES} more pair(s).")
    return pairs


def _pair_frames(truth: VideoSource, prediction: VideoSource, notes: list[str]) -> VideoPair:
    _check_frame_ids(truth, prediction)
    _check_frame_ids(prediction, truth)
    truth, prediction = _expand_held_frames(truth, prediction)
    if pair := _pair_by_timestamp(truth, prediction, notes):
        return pair
    if truth.frame_count != prediction.frame_count:
        shorter, longer = sorted((truth, prediction), key=lambda source: source.frame_count)
        raise InputError(
            f"{shorter.path} ends after {shorter.frame_count} frames, but {longer.path} has {longer.frame_count}. "
            "Trim them to the same frames."
        )
    return VideoPair(truth, prediction, range(truth.frame_count), range(truth.frame_count))


def _expand_held_frames(truth: VideoSource, prediction: VideoSource) -> tuple[VideoSource, VideoSource]:
    """Repeat the frames that a GIF holds, in the most plausible way that gives both videos the same length."""
    true_options = _list_expansions(truth, prediction)
    predicted_options = _list_expansions(prediction, truth)
    pairs = [pair for pair in product(true_options, predicted_options) if pair[0].frame_count == pair[1].frame_count]
    return pairs[0] if pairs else (true_options[0], predicted_options[0])


def _list_expansions(source: VideoSource, other: VideoSource) -> list[VideoSource]:
    """Return ``source`` at each plausible frame period. Rounded durations leave the period of a GIF uncertain."""
    durations = source.durations
    if durations is None:
        return [source]
    periods = list(find_frame_periods(durations))
    is_uniform = has_uniform_durations(durations)
    # A GIF in which every frame is held shows its period only in the other video.
    if other.durations is not None:
        periods += find_frame_periods(np.append(durations, other.durations))
    elif other.times is not None and other.frame_count > 1 and (not is_uniform or source.frame_count == 1):
        periods += find_frame_periods(np.append(durations, estimate_period(other.times)))
    repeats = dict.fromkeys(tuple(count_repeats(durations, period)) for period in periods)
    expansions = [source.repeat_frames(np.array(counts)) if max(counts) > 1 else source for counts in repeats]
    # A looping GIF often pauses on its last frame.
    has_final_pause = source.frame_count > 2 and has_uniform_durations(durations[:-1])
    return [*expansions, source] if has_final_pause or not expansions else expansions


def _check_frame_ids(source: VideoSource, other: VideoSource) -> None:
    """Raise if ``source`` is an image sequence whose frames cannot be matched with those of ``other``."""
    if source.frame_ids is None:
        return
    if other.frame_ids is not None:
        other_ids = set(other.frame_ids)
        if missing_ids := [frame_id for frame_id in source.frame_ids if frame_id not in other_ids]:
            raise InputError(
                f"{source.path} has the frame(s) {format_list(missing_ids, 5)}, which {other.path} lacks. "
                "Give corresponding frames the same number."
            )
        return
    numbers = [int(str(frame_id)) for frame_id in source.frame_ids if str(frame_id).isdecimal()]
    steps = np.diff(numbers)
    if len(numbers) == source.frame_count > 2 and steps.min() == 1 < steps.max():
        raise InputError(
            f"{source.path} has a gap after frame {numbers[steps.argmax()]}, so its frames cannot be matched with "
            f"those of {other.path}. Fill the gap, or renumber the images."
        )


def _pair_by_timestamp(truth: VideoSource, prediction: VideoSource, notes: list[str]) -> VideoPair | None:
    """Pair the simultaneous frames of two video files, or return None if frames should be paired by index."""
    true_times = truth.times
    predicted_times = prediction.times
    if true_times is None or predicted_times is None or min(truth.frame_count, prediction.frame_count) < 2:
        return None
    true_period = estimate_period(true_times)
    predicted_period = estimate_period(predicted_times)
    has_same_rate = np.isclose(true_period, predicted_period, rtol=0.05)
    rates = (
        f"{truth.path} has {1 / true_period:.4g} frames per second, and {prediction.path} {1 / predicted_period:.4g}"
    )

    if truth.frame_count == prediction.frame_count:
        is_misaligned = np.abs(true_times / true_period - predicted_times / predicted_period) > 0.75
        has_gap = _has_gap(true_times, true_period) or _has_gap(predicted_times, predicted_period)
        if not has_same_rate:
            notes.append(f"{rates}. Their frame counts are equal, so frames are paired by index.")
        elif is_misaligned.any() and has_gap:
            raise InputError(
                f"From frame {is_misaligned.argmax()} on, {truth.path} and {prediction.path} have different "
                "timestamps, as after a dropped frame. Encode both at one constant frame rate."
            )
        return None

    query_times = min(true_times, predicted_times, key=len)
    true_indices = find_nearest_indices(true_times, query_times)
    predicted_indices = find_nearest_indices(predicted_times, query_times)
    has_same_duration = abs(true_times[-1] - predicted_times[-1]) < 0.99 * max(true_period, predicted_period)
    if has_same_duration and are_aligned(true_times[true_indices], predicted_times[predicted_indices]):
        if has_same_rate:
            rates = f"{truth.path} has {truth.frame_count} frames, and {prediction.path} {prediction.frame_count}"
        notes.append(f"{rates}. Only frames with equal timestamps are scored.")
        return VideoPair(truth, prediction, true_indices.tolist(), predicted_indices.tolist())
    if not has_same_rate:
        raise InputError(f"{rates}, and their timestamps do not align. Encode both with the same frames.")
    return None


def _has_gap(times: np.ndarray, period: float) -> bool:
    return bool(np.diff(times).max() > 1.75 * period)
