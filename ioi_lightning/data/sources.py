"""Opens the recordings or the simulator that the data settings specify, as one source of episodes."""

from collections.abc import Sequence

from ioi_lightning.config.settings import DataSettings, RenderSettings
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.recordings.calibration_coverage import is_mostly_calibrated
from ioi_lightning.recordings.concat_source import ConcatSource
from ioi_lightning.recordings.recorded_source import RecordedSource, open_recorded_source
from ioi_lightning.recordings.selection import check_patterns
from ioi_lightning.recordings.source import Source
from ioi_lightning.sim.simulated_source import SimulatedSource

_READ_KEYS = ("path", "test_path", "reader", "mapping", "cameras", "size", "crop", "frame_stride", "commanded", "sim")
_SELECTION_KEYS = ("include", "exclude", "keep_static_video")


def get_source_settings(data: DataSettings) -> DataSettings:
    """Return ``data`` with every setting that does not affect the opened episodes reset to its default."""
    render = RenderSettings(max_faces=data.render.max_faces)
    return DataSettings(render=render, **{key: getattr(data, key) for key in _READ_KEYS + _SELECTION_KEYS})


def open_sources(data: DataSettings, allow_unmatched_patterns: bool = False) -> ConcatSource:
    """Open the selected, usable episodes. The result does not depend on the scheme, so all arms get the same ones.

    Args:
        allow_unmatched_patterns: Accept patterns in ``data.include`` and ``data.exclude`` that match no episode. It is
            for callers that open only some of the recordings for which the patterns were written.
    """
    has_recording_settings = data.mapping or data.cameras or data.crop or data.frame_stride > 1 or data.reader
    if has_recording_settings and not (data.path or data.test_path):
        raise InputError(
            "data.mapping, cameras, crop, frame_stride and reader apply only to recordings. Pass one with --data."
        )
    recordings = [open_recorded_source(entry, data) for entry in data.resolve_recordings(data.path)]
    test_recordings = [
        open_recorded_source(entry, data, is_test_data=True) for entry in data.resolve_recordings(data.test_path)
    ]
    sources: list[Source] = [*recordings]
    if not sources:
        sources.append(SimulatedSource(data.sim, data.size, data.render.max_faces, data.include, data.exclude))
    if not allow_unmatched_patterns:
        check_patterns(data.include, data.exclude, [source.selection for source in (*sources, *test_recordings)])
    # Separately, so that test data never changes the training episodes.
    _apply_usability_rules(recordings)
    _apply_usability_rules(test_recordings)
    _require_episodes(sources)
    _require_episodes(test_recordings)
    return ConcatSource(sources, test_recordings)


def _apply_usability_rules(recordings: Sequence[RecordedSource]) -> None:
    """Reject a recording with too many faults, and drop the episodes without a camera pose if they are few."""
    for recording in recordings:
        if recording.rejection_reason:
            raise InputError(recording.rejection_reason)
    if is_mostly_calibrated(recordings):
        for recording in recordings:
            recording.drop_episodes_without_pose()


def _require_episodes(sources: Sequence[Source]) -> None:
    if sources and not any(source.episodes for source in sources):
        names = format_list(source.name for source in sources)
        raise InputError(f"data.include and data.exclude leave no episode of {names}. Change the patterns.")
