"""Records of the episodes that an artifact was trained or fitted on, which must not be in a test split."""

from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, NamedTuple

from ioi_lightning.recordings.episode import Recording
from ioi_lightning.recordings.fingerprint import EpisodeFingerprint
from ioi_lightning.recordings.mapping import Mapping
from ioi_lightning.storage.records import Record

SEEN_EPISODES_FILE = "seen_episodes.json"


class SeenEpisodes(Record):
    """The episodes that a backbone, a search, a calibration or the generator of a dataset learned from."""

    REPAIR_HINT: ClassVar[str] = "Restore it from a copy, or create the backbone or the dataset again."

    artifact: str = ""
    """A noun phrase that names the artifact in messages, such as "the backbone NAME"."""
    episodes: tuple[EpisodeFingerprint, ...]
    partial: tuple[tuple[str, float], ...] = ()
    """Under ``data.split.by_time``: an episode's digest of signals, and the leading fraction that was used."""

    @classmethod
    def merge(cls, records: Iterable[SeenEpisodes]) -> SeenEpisodes:
        """Return the union of ``records``."""
        episodes: dict[tuple[str, str], EpisodeFingerprint] = {}
        fractions: dict[str, float] = {}
        for record in records:
            partial = dict(record.partial)
            for episode in record.episodes:
                episodes.setdefault((episode.signals, episode.frames), episode)
                fractions[episode.signals] = max(fractions.get(episode.signals, 0), partial.get(episode.signals, 1))
        partial_episodes = tuple((signals, fraction) for signals, fraction in fractions.items() if fraction < 1)
        return cls(episodes=tuple(episodes.values()), partial=partial_episodes)


class Provenance(NamedTuple):
    """The episodes on which a source's calibration and generated video depend."""

    calibration: SeenEpisodes | None = None
    camera_pose_episodes: tuple[EpisodeFingerprint, ...] = ()
    """The episodes whose own video was used to fit the pose of a camera that had moved."""
    generator: SeenEpisodes | None = None
    """None unless a world model generated the video."""


def read_seen_episodes(directory: Path, artifact: str) -> SeenEpisodes | None:
    """Read the record in ``directory`` and name it ``artifact``. Return None if the directory has no record."""
    path = directory / SEEN_EPISODES_FILE
    return SeenEpisodes.read(path).replace(artifact=artifact) if path.exists() else None


def read_provenance(name: str, recording: Recording, mapping: Mapping) -> Provenance:
    """Collect the records of the recording ``name``: its mapping's, and that of a dataset that ``--lerobot`` wrote."""
    artifact = f"the model that generated {Path(name).name}"
    metadata_directories = dict.fromkeys(file.parent for file in recording.metadata)
    records = [record for directory in metadata_directories if (record := read_seen_episodes(directory, artifact))]
    robot_episodes = mapping.fitted_on.robot
    calibration = SeenEpisodes(artifact="the calibration", episodes=robot_episodes) if robot_episodes else None
    return Provenance(calibration, mapping.fitted_on.camera_pose, next(iter(records), None))
