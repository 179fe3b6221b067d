"""Calibrates one named camera over many episodes: a pose for each station, and the robot parameters that they share."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from ioi_lightning.calibration.candidates import CalibrationProblem
from ioi_lightning.calibration.consensus import combine_fits
from ioi_lightning.calibration.episodes import SourceEpisode, UnreadableEpisodesError, sample_evenly
from ioi_lightning.calibration.evidence import Clip, Observations, compute_intrinsics_scale, gather
from ioi_lightning.calibration.fit import Fit, RefusedError, fit_camera, refit_camera
from ioi_lightning.calibration.free_parameters import FreeParameters
from ioi_lightning.calibration.identifiability import Undecided
from ioi_lightning.calibration.keypoint_file import Annotation
from ioi_lightning.calibration.parameters import Estimate, Prior
from ioi_lightning.calibration.refinement import approximate_pinhole
from ioi_lightning.calibration.rejection_image import draw_rejected_fit
from ioi_lightning.calibration.stations import BackgroundEdges, StationClusterer, is_wrist_camera
from ioi_lightning.calibration.validation import ValidationReport
from ioi_lightning.errors import InputError
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.mapping import FixedCamera
from ioi_lightning.runtime.parallel import parallel_map
from ioi_lightning.runtime.progress import track_progress

MAX_STATIONS = 2000
_MAX_SIGN_SEARCHES = 3
_FRAMES_PER_STATION = 3000
_WRIST_CHECK_FRAMES = 300
_WRIST_CAMERA_REASON = "the whole image moves with the robot, as for a wrist camera, so it has no fixed pose"
_NO_ROBOT_FIT_REASON = "the robot could not be fitted on the episodes that were selected for it"

type FitOutcome = Fit | RefusedError


class AcceptedStation(NamedTuple):
    """A validated camera, and the episodes to which it applies."""

    episodes: list[SourceEpisode]
    camera: FixedCamera
    report: ValidationReport
    distortion_error: float
    """The error of the pinhole ``camera`` that is due to lens distortion, in recorded pixels."""
    fitted_episodes: list[SourceEpisode]
    """Those of ``episodes`` whose video was fitted. The others were only compared with them by their backgrounds."""


class RejectedStation(NamedTuple):
    """Episodes that get no camera."""

    episodes: list[SourceEpisode]
    reason: str
    hint: str = ""
    image: Image | None = None
    """A contact sheet of the best fit. Only a camera's first rejected fit has one."""


@dataclass
class CameraResult:
    """The calibration of one named camera."""

    name: str
    accepted: list[AcceptedStation] = field(default_factory=list)
    rejected: list[RejectedStation] = field(default_factory=list)
    robot_posterior: Prior | None = None
    """The robot parameters after this camera. Those that it determined are fixed for further cameras."""
    undecided: Undecided | None = None
    """None unless this camera passed on the episodes that were selected for the robot."""

    @property
    def accepted_episode_count(self) -> int:
        """The number of episodes that have a camera pose."""
        return sum(len(station.episodes) for station in self.accepted)


class _Station(NamedTuple):
    episodes: list[SourceEpisode]
    fitted_episodes: list[SourceEpisode]


class CameraFitter:
    """Calibrates the camera ``name``.

    Args:
        robot_posterior: The result of the cameras that were fitted before it.
        annotations: The keypoints in this camera's frames.
    """

    def __init__(
        self,
        name: str,
        converter: ActionConverter,
        parameters: FreeParameters,
        robot_posterior: Prior | None,
        annotations: Sequence[Annotation] = (),
    ) -> None:
        self._annotations = annotations
        self._name = name
        self._converter = converter
        self._parameters = parameters
        self._body = parameters.body
        self._result = CameraResult(name, robot_posterior=robot_posterior)
        self._robot_estimates: list[Estimate] = []

    def fit_episodes(self, episodes: Sequence[SourceEpisode], robot_episodes: Sequence[SourceEpisode]) -> CameraResult:
        """Fit the robot and the intrinsics on ``robot_episodes``, and a pose for each station that has none of them."""
        episodes = [source for source in episodes if self._name in source.episode.cameras]
        if not episodes:
            self._result.rejected.append(RejectedStation([], "no readable episode has its video"))
            return self._result
        # This comes first, because a wrist camera would get a separate station for every episode.
        if self._is_wrist_camera(episodes):
            self._result.rejected.append(RejectedStation(episodes, _WRIST_CAMERA_REASON))
            return self._result
        robot_names = {source.name for source in robot_episodes}
        robot_stations = []
        other_groups = []
        for group in self._group_by_station(episodes):
            if fitted_episodes := [source for source in group if source.name in robot_names]:
                robot_stations.append(_Station(group, fitted_episodes))
            else:
                other_groups.append(group)
        robot_stations.sort(key=lambda station: -sum(source.episode.length for source in station.fitted_episodes))
        self._fit_robot_stations(robot_stations)
        if self._result.robot_posterior is None:
            self._result.rejected += [RejectedStation(group, _NO_ROBOT_FIT_REASON) for group in other_groups]
            return self._result
        outcomes = parallel_map(self._fit_other_station, other_groups)
        for outcome in track_progress(outcomes, f"fitting {self._name} for the other episodes", len(other_groups)):
            self._add_outcome(outcome)
        return self._result

    def _is_wrist_camera(self, episodes: Sequence[SourceEpisode]) -> bool:
        sample = sample_evenly(episodes, 2)
        return all(
            is_wrist_camera(self._observe([source], _WRIST_CHECK_FRAMES).keyframes)
            for source in track_progress(sample, f"checking {self._name}", len(sample))
        )

    def _group_by_station(self, episodes: Sequence[SourceEpisode]) -> list[list[SourceEpisode]]:
        """Cluster ``episodes`` by camera pose. Unreadable ones are collected, and raised in a single error."""
        clusterer = StationClusterer()
        groups = defaultdict(list)
        causes = {}
        backgrounds = parallel_map(self._read_background, episodes)
        for source, background in zip(episodes, track_progress(backgrounds, f"comparing {self._name}", len(episodes))):
            if isinstance(background, InputError):
                causes[source.name] = str(background)
            elif background.has_camera_moved:
                self._add_outcome(RejectedStation([source], "the camera moved during the episode"))
            else:
                groups[clusterer.assign_station(background)].append(source)
            if len(groups) > MAX_STATIONS:
                raise InputError(f"Camera {self._name} has more than {MAX_STATIONS} poses. Split the recording.")
        if causes:
            raise UnreadableEpisodesError(causes)
        return list(groups.values())

    def _read_background(self, source: SourceEpisode) -> BackgroundEdges | InputError:
        footage = source.episode.cameras[self._name]
        indices = np.linspace(0, source.episode.length - 1, 4).astype(int).tolist()
        try:
            footage.validate()
            frames = [frame for index in indices for frame in footage.read(range(index, index + 1))]
        except InputError as error:
            return error
        return BackgroundEdges.from_frames(frames)

    def _observe(
        self, episodes: Sequence[SourceEpisode], max_frames: int | None = None, dense: bool = False
    ) -> Observations:
        clips = []
        for source in episodes:
            joints = source.read_joints(self._converter)[:max_frames]
            clips.append(Clip(source.read_frames(self._name, range(len(joints))), joints))
        return gather(clips, dense)

    def _observe_station(self, station: _Station, dense: bool = False) -> Observations:
        names = {source.name for source in station.episodes}
        keypoints = tuple(keypoint for episode, keypoint in self._annotations if episode in names)
        return replace(self._observe(station.fitted_episodes, dense=dense), keypoints=keypoints)

    def _fit_robot_stations(self, stations: list[_Station]) -> None:
        """Fit camera and robot at each station, combine the robot parameters, and refit the cameras with the result."""
        observing = parallel_map(lambda station: self._observe_station(station, dense=True), stations)
        observations = list(track_progress(observing, f"tracking {self._name}", len(stations)))
        outcomes = list(track_progress(self._fit_jointly(observations), f"fitting {self._name}", len(stations)))
        if fits := [outcome for outcome in outcomes if isinstance(outcome, Fit)]:
            self._robot_estimates = [fit.estimate for fit in fits]
            prior = self._parameters.build_robot_prior(self._result.robot_posterior)
            self._result.robot_posterior, self._result.undecided = combine_fits(fits, prior)
        elif stations and self._result.robot_posterior is not None:
            outcomes[0] = self._detect_other_lag(observations[0]) or outcomes[0]
        if fits and len(stations) > 1:
            refitting = parallel_map(lambda pair: self._fit_with_fixed_robot(*pair), zip(observations, outcomes))
            outcomes = list(track_progress(refitting, f"refitting {self._name}", len(stations)))
        for outcome in map(self._build_station_result, stations, observations, outcomes, strict=True):
            self._add_outcome(outcome)

    def _fit_jointly(self, observations_by_station: list[Observations]) -> Iterator[FitOutcome]:
        """Fit camera and robot at each station. The first accepted fit sets the signs and initializes the rest."""
        for index, observations in enumerate(observations_by_station):
            search_signs = index < _MAX_SIGN_SEARCHES
            outcome = _try_fit(fit_camera, self._body, observations, self._build_prior(observations), search_signs)
            yield outcome
            if isinstance(outcome, Fit):
                remaining = observations_by_station[index + 1 :]
                correction = outcome.estimate.correction
                priors = [replace(self._build_prior(other), correction=correction) for other in remaining]
                yield from parallel_map(
                    lambda pair: _try_fit(fit_camera, self._body, *pair, False), zip(remaining, priors)
                )
                return

    def _detect_other_lag(self, observations: Observations) -> RefusedError | None:
        """Return a rejection that explains the lag, if this camera passes only with a lag of its own."""
        prior = self._build_prior(observations)
        lag_std = self._parameters.build_robot_prior().lag_std
        if prior.lag_std or not lag_std:
            return None
        outcome = _try_fit(fit_camera, self._body, observations, replace(prior, lag_std=lag_std), False)
        if isinstance(outcome, RefusedError):
            return None
        difference = outcome.estimate.correction.lag - prior.correction.lag
        return RefusedError(
            f"its video is {abs(difference):.1f} frame(s) {'later' if difference > 0 else 'earlier'} than that of the "
            "accepted camera, and a mapping has one lag",
            f"It passes with its own lag. To write a second mapping for it, pass the new mapping as --mapping, with "
            f"--camera {shlex.quote(self._name)} --keep joints,bases.",
            outcome.estimate,
        )

    def _build_prior(self, observations: Observations) -> Prior:
        return self._parameters.build_prior(observations.recorded_size, self._result.robot_posterior)

    def _build_fixed_robot_prior(self, observations: Observations) -> tuple[Prior, list[Estimate]]:
        """Return a prior that fixes the robot, and the robot stations' estimates for frames of the same size."""
        prior = self._build_prior(observations)
        prior = replace(
            prior, offset_std=0 * prior.offset_std, gain_std=0 * prior.gain_std, base_std=0 * prior.base_std
        )
        estimates = [
            estimate
            for estimate in self._robot_estimates
            if (estimate.camera.principal_point == prior.intrinsics[2:]).all()
        ]
        return prior, estimates

    def _fit_with_fixed_robot(self, observations: Observations, previous: FitOutcome | None) -> FitOutcome:
        """Fit pose and intrinsics. Moving a camera rarely changes its intrinsics, so other stations give a prior."""
        prior, estimates = self._build_fixed_robot_prior(observations)
        if prior.focal_std and len(estimates) >= 3:
            intrinsics = np.array([estimate.camera.parameters for estimate in estimates])
            median = np.median(intrinsics, 0)
            robust_std = 1.5 * np.median(np.abs(np.log(intrinsics[:, 0] / median[0])))
            prior = replace(prior, intrinsics=median, focal_std=max(robust_std, 0.01), aspect_std=0.005)
        if isinstance(previous, Fit):
            prior = replace(prior, distortion_std=previous.prior.distortion_std)
            return _try_fit(refit_camera, self._body, observations, previous.estimate, prior)
        return _try_fit(fit_camera, self._body, observations, prior)

    def _fit_pose(self, observations: Observations) -> FitOutcome:
        """Fit only the pose, with the robot stations' median intrinsics. If that fails, fit the intrinsics too."""
        prior, estimates = self._build_fixed_robot_prior(observations)
        if prior.focal_std and estimates:
            intrinsics = np.median([estimate.camera.parameters for estimate in estimates], 0)
            distortion = float(np.median([estimate.distortion for estimate in estimates]))
            pose_prior = replace(prior, intrinsics=intrinsics, focal_std=0.0, aspect_std=0.0)
            outcome = _try_fit(fit_camera, self._body, observations, pose_prior)
            if isinstance(outcome, Fit) and outcome.estimate.distortion != distortion:
                estimate = replace(outcome.estimate, distortion=distortion)
                outcome = _try_fit(refit_camera, self._body, observations, estimate, pose_prior)
            if isinstance(outcome, Fit):
                return outcome
        return self._fit_with_fixed_robot(observations, None)

    def _fit_other_station(self, episodes: list[SourceEpisode]) -> AcceptedStation | RejectedStation:
        mean_length = np.mean([source.episode.length for source in episodes])
        station = _Station(episodes, sample_evenly(episodes, int(np.clip(_FRAMES_PER_STATION / mean_length, 3, 12))))
        observations = self._observe_station(station)
        return self._build_station_result(station, observations, self._fit_pose(observations))

    def _build_station_result(
        self, station: _Station, observations: Observations, outcome: FitOutcome
    ) -> AcceptedStation | RejectedStation:
        problem = CalibrationProblem(self._body, observations)
        if isinstance(outcome, RefusedError):
            if is_wrist_camera(observations.keyframes):
                return RejectedStation(station.episodes, _WRIST_CAMERA_REASON)
            names = [source.name for source in station.fitted_episodes]
            image = draw_rejected_fit(problem, outcome.estimate, self._name, names)
            return RejectedStation(station.episodes, str(outcome), outcome.hint, image)
        camera, error = approximate_pinhole(problem, outcome.estimate)
        scale = compute_intrinsics_scale(observations.recorded_size)
        fixed_camera = FixedCamera(
            intrinsics=(camera.parameters / scale).round(4).tolist(),
            size=observations.recorded_size,
            camera_from_world=camera.camera_from_world[:3].round(6).tolist(),
        )
        return AcceptedStation(
            station.episodes, fixed_camera, outcome.report, error / scale[0], station.fitted_episodes
        )

    def _add_outcome(self, station: AcceptedStation | RejectedStation) -> None:
        if isinstance(station, AcceptedStation):
            self._result.accepted.append(station)
        else:
            has_image = any(rejected.image for rejected in self._result.rejected)
            self._result.rejected.append(station._replace(image=None) if has_image else station)


def _try_fit(function: Callable[..., Fit], *arguments: object) -> FitOutcome:
    try:
        return function(*arguments)
    except RefusedError as error:
        return error.with_traceback(None)  # The traceback would keep the search's arrays in memory.
