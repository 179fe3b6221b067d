"""Finds the episodes that an upstream artifact learned from: a backbone, a search, a calibration or a generator."""

from collections import defaultdict
from collections.abc import Sequence

from ioi_lightning.data.splits.deduplication import group_duplicates
from ioi_lightning.recordings.concat_source import ConcatSource
from ioi_lightning.recordings.provenance import SeenEpisodes


class UpstreamFilter:
    """Matches the episodes of ``source``, and their copies, against ``records``."""

    def __init__(self, source: ConcatSource, records: Sequence[SeenEpisodes]) -> None:
        self._seen_frame_counts: dict[int, dict[str, int]] = defaultdict(dict)
        for record in records:
            groups = group_duplicates(source, record.episodes, [record.artifact] * len(record.episodes))
            seen_groups = set(groups.stored)
            fractions = dict(record.partial)
            for episode, group in enumerate(groups.source):
                if group in seen_groups:
                    fraction = fractions.get(source.fingerprints[episode].signals, 1)
                    counts = self._seen_frame_counts[episode]
                    frame_count = round(fraction * source.episodes[episode].frame_count)
                    counts[record.artifact] = max(frame_count, counts.get(record.artifact, 0))

    def find_artifact(self, episode: int, start_frame: int = 0) -> str | None:
        """Return the name of an artifact that learned from ``episode`` at or after ``start_frame``, or None."""
        counts = self._seen_frame_counts.get(episode, {})
        return next((artifact for artifact, frame_count in counts.items() if frame_count > start_frame), None)


def get_source_records(source: ConcatSource, by_time: bool) -> list[SeenEpisodes]:
    """Return the records of the calibrations and generated datasets in ``source``.

    Under ``by_time`` every episode is tested on, so calibration episodes cannot be excluded, and a note reports that.
    """
    records = [recording.provenance.generator for recording in source.sources]
    if not by_time:
        records += [recording.provenance.calibration for recording in source.sources]
    return [record for record in records if record]
