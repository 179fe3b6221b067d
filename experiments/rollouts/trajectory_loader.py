"""Resolves a ``RolloutRequest`` to the trajectories that the rollouts follow."""

import statistics
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from experiments.rollouts.request import RolloutRequest
from experiments.rollouts.trajectories import Trajectory, load_episode_trajectory, load_image_state, read_actions
from ioi_lightning.config.settings import DataSettings
from ioi_lightning.env.initial_state import InitialState
from ioi_lightning.env.loading import open_held_out_episodes
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.recordings.provenance import SeenEpisodes
from ioi_lightning.runtime.files import require_file
from ioi_lightning.runtime.notes import emit_note
from ioi_lightning.sim.tasks import FRAME_SECONDS
from ioi_lightning.storage import cache


class TrajectoryLoader:
    """An iterable of the trajectories of a request, which reads each episode lazily.

    Args:
        exports_dataset: Makes the training split the default, so that the dataset contains no test episode.

    Attributes:
        digest: A hash of the request and of the contents of its files and episodes.
    """

    def __init__(self, model: WorldModel, request: RolloutRequest, exports_dataset: bool = False) -> None:
        self._model = model
        self._request = request
        input_paths = [Path(name) for name in (request.image, request.actions) if name]
        if request.mapping and Path(request.mapping).is_file():  # It may also be a bundled name or a directory.
            input_paths.append(Path(request.mapping))
        content_digests = [cache.digest_files([require_file(path) for path in input_paths])]
        if not request.image:
            self._select_segments(exports_dataset)
            episode_digests = self._episodes.source.digests
            for segment in self._segments:
                content_digests.append(cache.compute_digest(episode_digests[segment.episode], segment[1:]))
        self.digest = cache.compute_digest(asdict(request), content_digests)

    def __len__(self) -> int:
        return 1 if self._request.image else len(self._segments)

    def __iter__(self) -> Iterator[Trajectory]:
        request = self._request
        if request.image:
            path = Path(request.image)
            initial_state = load_image_state(self._model, path, request.state, request.instruction)
            yield self._load_action_trajectory(path.stem, initial_state)
            return
        for segment in self._segments:
            trajectory = load_episode_trajectory(self._model, self._episodes, segment, request.start, request.frames)
            if request.actions:
                trajectory = self._load_action_trajectory(trajectory.name, trajectory.initial_state)
            yield trajectory

    def get_source_episodes(self) -> SeenEpisodes | None:
        """Return the provenance of the episodes that the rollouts follow, or None if they start from an image."""
        if self._request.image:
            return None
        source = self._episodes.source
        stop_by_episode = {segment.episode: segment.stop for segment in self._segments}
        followed_episodes = SeenEpisodes(
            episodes=tuple(source.fingerprints[episode] for episode in stop_by_episode),
            partial=tuple(
                (source.fingerprints[episode].signals, stop / source.episodes[episode].frame_count)
                for episode, stop in stop_by_episode.items()
            ),
        )
        return SeenEpisodes.merge([followed_episodes, self._episodes.split_manifest.get_seen_episodes("train")])

    def get_frame_rate(self) -> float | None:
        """Return ``--fps``, or else the rate of the episodes or of the model's training data. None if it is unknown."""
        if self._request.fps:
            return self._request.fps
        if self._request.image:
            rates = [member.fps for member in self._model.split_manifest.members] if self._model.split_manifest else []
        else:
            rates = [self._episodes.source.episodes[segment.episode].fps for segment in self._segments]
        if known_rates := [rate for rate in rates if rate]:
            return statistics.median_low(known_rates)
        return 1 / FRAME_SECONDS if self._model.data.is_simulated else None

    def _select_segments(self, exports_dataset: bool) -> None:
        request = self._request
        split_name = request.split or ("train" if exports_dataset and not request.episode else "test")
        self._episodes = open_held_out_episodes(
            self._model, self._resolve_data_settings(), split_name, include_new=bool(request.data)
        )
        requested_count = request.episodes or 1
        if request.episode:
            self._segments = [self._episodes.find_segment(request.episode)]
        else:
            self._segments = self._episodes.segments[:requested_count]
        if self._episodes.is_training_data(self._segments[0]):
            emit_note("The episode may be in the model's training data, so its video is written but not scored.")
        if len(self._segments) < requested_count:
            emit_note(f"--episodes is {requested_count}, but only {len(self._segments)} are available.")

    def _resolve_data_settings(self) -> DataSettings:
        """Return the model's data settings, with ``--data`` applied or simulated episodes extended to ``--frames``."""
        data = self._model.data
        request = self._request
        if request.data:
            mapping = request.mapping or data.mapping
            return data.replace(path=request.data, mapping=mapping, cameras=request.camera or data.cameras)
        if data.is_simulated and request.frames and not request.actions:
            frame_count = request.start + data.history + request.frames
            if frame_count > data.sim.frames:
                return data.replace(sim=data.sim.parse(data.sim.to_dict() | {"frames": frame_count}, "--frames"))
        return data

    def _load_action_trajectory(self, name: str, initial_state: InitialState) -> Trajectory:
        """Return the trajectory of the ``--actions`` file, which has no ground truth."""
        request = self._request
        assert request.actions
        embodiment = self._model.rig.embodiment
        joints = read_actions(embodiment, Path(request.actions), initial_state.joints[-1], request.mapping)
        return Trajectory(name, initial_state, joints[: request.frames])
