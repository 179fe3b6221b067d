"""The calibration pipeline: from recordings and an approximate mapping to a calibrated mapping and its overlays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioi_lightning.calibration.camera_fitter import CameraFitter, CameraResult
from ioi_lightning.calibration.episode_selection import record_episodes, select_robot_subsets
from ioi_lightning.calibration.episodes import (
    SourceEpisode,
    UnreadableEpisodesError,
    normalize_path,
    open_episodes,
    sample_evenly,
    screen_signals,
)
from ioi_lightning.calibration.fit import RefusedError
from ioi_lightning.calibration.free_parameters import FreeParameters
from ioi_lightning.calibration.identifiability import Undecided
from ioi_lightning.calibration.keypoint_file import Annotation, read_annotations
from ioi_lightning.calibration.link_colours import estimate_link_colours
from ioi_lightning.calibration.mapping_update import apply_correction, build_calibration_entry
from ioi_lightning.calibration.outputs import check_output_files, write_outputs, write_rejected_fits
from ioi_lightning.calibration.parameters import Prior
from ioi_lightning.calibration.rendered_frames import EpisodeView, render_frames
from ioi_lightning.calibration.summary import (
    describe_camera,
    describe_episodes,
    describe_robot,
    describe_undecided,
    describe_unreadable,
)
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.episode import Recording
from ioi_lightning.recordings.faults import MappingMismatchError
from ioi_lightning.recordings.mapping import Mapping

_LIMIT_CHECK_EPISODES = 50
_COLOUR_FRAMES = 72
_COLOUR_VIEWS = 8
_MAX_LAG_CHANGE = 0.5
"""In frames. A larger change invalidates the initial mapping's other cameras."""


@dataclass(frozen=True)
class CalibrationResult:
    """The result of ``calibrate``."""

    mapping: Mapping
    cameras: list[CameraResult]
    summary: list[str]
    """Lines of text on what was estimated, rejected and excluded."""
    files: list[Path]
    """The paths of the mapping, the overlay image and the overlay video."""


def calibrate(
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    mapping: str | Path | None = None,
    cameras: Sequence[str] = (),
    keep: Sequence[str] = (),
    intrinsics: Sequence[float] | None = None,
    reader: str | None = None,
    test_data: str | Path | Sequence[str | Path] = (),
    keypoints: str | Path | None = None,
) -> CalibrationResult:
    """Estimate cameras, joint signs and offsets, and lag from video, and write them as a new mapping.

    Unreadable episodes are excluded and listed in the summary, unless they are the majority.

    Args:
        data: Recordings of one robot, which share a mapping.
        out: The path of the new mapping, ending in .yaml. The overlays are written beside it, as .png and .mp4.
        mapping: The initial mapping. Defaults to the recordings' own.
        cameras: The cameras to calibrate. Defaults to the mapping's ``cameras``, or else all.
        keep: Known values to leave unchanged: ``joints``, ``lag``, ``bases``, or glob patterns for joint names.
        intrinsics: fx, fy, cx and cy in recorded pixels, if they are known.
        reader: A Python file with a custom reader for the recordings' format.
        test_data: Further recordings, for which only camera poses are fitted.
        keypoints: A CSV file with pixel positions of the end effector's tip, from which the camera search starts.

    Raises:
        RefusedError: If no camera passes validation in any episode. No mapping is written, and the best fits are
            drawn in an image whose name ends in _rejected.png.
    """
    files = check_output_files(Path(out).expanduser())
    names = _list_paths(data)
    test_names = _list_paths(test_data)
    test_paths = set(map(normalize_path, test_names))
    if repeated := [name for name in names if normalize_path(name) in test_paths]:
        raise InputError(f"{format_list(repeated)} is given both as data and as --test-data. Give it once.")
    episodes, initial, recording = open_episodes(names + test_names, str(mapping) if mapping else None, cameras, reader)
    full_names = [recording.resolve_camera_name(name, format_list(names)) for name in cameras or initial.cameras]
    selected_cameras = list(dict.fromkeys(full_names))
    if intrinsics is not None and len(selected_cameras or recording.cameras) > 1:
        raise InputError(f"Intrinsics belong to one camera. Choose it with --camera: {format_list(recording.cameras)}.")
    converter = ActionConverter(initial.build_robot(), initial.actions, initial.hold, enforce_limits=False)
    digests, signal_errors = screen_signals(episodes, converter)
    annotations = {}
    if keypoints:
        camera_names = selected_cameras or recording.cameras
        annotations = read_annotations(Path(keypoints).expanduser(), episodes, recording, camera_names, converter)
    calibrator = _Calibrator(
        initial, recording, converter, selected_cameras, keep, intrinsics, test_paths, digests, annotations, files[0]
    )

    # Damage within a video is found only when it is decoded, so the calibration restarts without that episode.
    unreadable = recording.unreadable | signal_errors
    while True:
        episodes = _exclude_unreadable(episodes, unreadable)
        try:
            calibrated, results, summary = calibrator.calibrate_episodes(episodes)
            write_outputs(calibrated, results, files)
        except UnreadableEpisodesError as error:
            unreadable |= error.causes
        except RefusedError as error:
            raise RefusedError("\n".join([str(error), *describe_unreadable(unreadable)])) from None
        else:
            summary += [*describe_unreadable(unreadable), *dict.fromkeys(recording.notes)]
            summary += write_rejected_fits(results, files[0])
            return CalibrationResult(calibrated, results, summary, files)


def _list_paths(paths: str | Path | Sequence[str | Path]) -> list[str]:
    if isinstance(paths, str | Path):
        return [str(paths)]
    return [str(path) for path in paths]


def _exclude_unreadable(episodes: Sequence[SourceEpisode], causes: dict[str, str]) -> list[SourceEpisode]:
    """Return the episodes that are not in ``causes``. If those are the minority, the mapping is probably wrong."""
    readable = [source for source in episodes if source.name not in causes]
    if len(readable) < len(causes):
        raise InputError(
            f"{len(causes)} of {len(causes) + len(readable)} episode(s) are unreadable with this mapping. "
            f"The first: {next(iter(causes.values()))}"
        )
    return readable


class _RobotFit(NamedTuple):
    """The results of all cameras, for one subset of episodes on which the robot was fitted."""

    episodes: list[SourceEpisode]
    parameters: FreeParameters
    results: list[CameraResult]
    posterior: Prior


@dataclass(frozen=True)
class _Calibrator:
    """The inputs of a calibration that do not depend on which episodes are readable."""

    initial: Mapping
    recording: Recording
    converter: ActionConverter
    selected_cameras: list[str]
    """Empty if neither the caller nor the mapping selects cameras."""
    keep: Sequence[str]
    intrinsics: Sequence[float] | None
    test_paths: set[str]
    digests: dict[str, str]
    annotations: dict[str, list[Annotation]]
    """By camera name."""
    output_file: Path

    @property
    def _used_digests(self) -> set[str]:
        return {fingerprint.signals for fingerprint in self.initial.fitted_on.robot}

    def calibrate_episodes(self, episodes: list[SourceEpisode]) -> tuple[Mapping, list[CameraResult], list[str]]:
        """Return the calibrated mapping, each camera's result, and the summary."""
        # This validates the arguments and the units before any video is decoded.
        self._build_parameters(self._read_joints(sample_evenly(episodes, _LIMIT_CHECK_EPISODES)))
        fit = self._fit_robot(episodes)
        accepted = [result for result in fit.results if result.accepted]
        correction = fit.posterior.correction
        undecided = reduce(Undecided.intersect, [result.undecided for result in accepted if result.undecided])
        summary = [line for result in fit.results for line in describe_camera(result)]
        summary += describe_robot(fit.parameters, fit.posterior)
        summary += describe_undecided(fit.parameters, correction, undecided)

        mapping = apply_correction(self.initial, fit.parameters, correction)
        fitted_names = {result.name for result in fit.results}
        retained = {
            key: camera
            for key, camera in self.initial.calibration.items()
            if self._resolve_camera_key(key) not in fitted_names
        }
        if retained and not _has_same_kinematics(mapping, self.initial):
            summary.append(
                f"The calibration of {format_list(retained)} is dropped, as it was for other joint values or lag."
            )
            retained = {}
        best_camera = max(accepted, key=lambda result: result.accepted_episode_count)
        mapping = mapping.replace(
            calibration=retained | {result.name: build_calibration_entry(result) for result in accepted},
            cameras=[result.name for result in accepted] if self.selected_cameras else [best_camera.name],
        )

        converter = _build_checked_converter(mapping, episodes)
        robot_views, pose_views = _split_fitted_views(accepted, fit.episodes)
        if not self.initial.colours and (colours := _fit_colours(mapping, converter, robot_views)):
            mapping = mapping.replace(colours=colours)
            summary.append("The robot's colours differ from its URDF, so each link's was estimated from the video.")
        elif self.initial.colours:
            summary.append("The link colours of the initial mapping are kept.")
        else:
            summary.append(
                "The URDF's colours are kept, as the video does not clearly contradict them. If the robot has other "
                "colours, set 'colours' in the mapping."
            )

        # Any initial robot value may remain, so its episodes are inherited. Initial poses remain only in ``retained``.
        inherited = self.initial.fitted_on if retained else self.initial.fitted_on.replace(camera_pose=())
        used_digests = self._used_digests
        robot_episodes = [source for source in episodes if self.digests[source.name] in used_digests] + fit.episodes
        pose_episodes = [view.source for view in pose_views]
        fitted_on = record_episodes(robot_episodes, pose_episodes, inherited, mapping.cameras, converter)
        mapping = mapping.replace(fitted_on=fitted_on)
        return mapping, fit.results, summary + describe_episodes(mapping, fit.episodes, episodes)

    def _read_joints(self, episodes: Sequence[SourceEpisode]) -> np.ndarray:
        return np.concatenate([source.read_joints(self.converter) for source in episodes])

    def _build_parameters(self, joints: np.ndarray) -> FreeParameters:
        return FreeParameters(self.initial, self.converter, joints, self.keep, self.intrinsics)

    def _fit_robot(self, episodes: list[SourceEpisode]) -> _RobotFit:
        """Fit all cameras on successive subsets of ``episodes``, until one camera is accepted."""
        camera_names = self.selected_cameras or self.recording.cameras
        eligible = [
            source
            for source in episodes
            if source.recording_path not in self.test_paths and source.episode.cameras.keys() & camera_names
        ]
        failures: list[CameraResult] = []
        for subset in select_robot_subsets(eligible, self.digests, self._used_digests):
            joints = self._read_joints(subset)
            parameters = self._build_parameters(joints)
            results, posterior = _fit_cameras(
                camera_names, episodes, subset, self.converter, parameters, self.annotations
            )
            if posterior is not None:
                correction = parameters.clamp_grippers(posterior.correction, joints)
                return _RobotFit(subset, parameters, results, replace(posterior, correction=correction))
            failures += results
        lines = ["No camera passed validation, so no mapping was written."]
        lines += chain.from_iterable(dict.fromkeys(tuple(describe_camera(result)) for result in failures))
        lines += write_rejected_fits(failures, self.output_file)
        raise RefusedError("\n".join(lines))

    def _resolve_camera_key(self, key: str) -> str:
        """Return the full name of a key of ``Mapping.calibration``, or ``key`` for another recording's camera."""
        try:
            return self.recording.resolve_camera_name(key)
        except InputError:
            return key


def _fit_cameras(
    names: Sequence[str],
    episodes: Sequence[SourceEpisode],
    robot_episodes: Sequence[SourceEpisode],
    converter: ActionConverter,
    parameters: FreeParameters,
    annotations: dict[str, list[Annotation]],
) -> tuple[list[CameraResult], Prior | None]:
    """Fit the cameras ``names`` in order. Return their results and the robot's posterior, or None if all fail.

    Cameras that failed before the first success are retried with its robot parameters.
    """
    results: dict[str, CameraResult] = {}
    posterior = None
    queue = list(names)
    while queue:
        name = queue.pop(0)
        fitter = CameraFitter(name, converter, parameters, posterior, annotations.get(name, ()))
        result = fitter.fit_episodes(episodes, robot_episodes)
        if result.accepted:
            if posterior is None:
                queue.extend(results)
            posterior = result.robot_posterior
        results[name] = result
    return list(results.values()), posterior


def _split_fitted_views(
    results: Sequence[CameraResult], robot_episodes: Sequence[SourceEpisode]
) -> tuple[list[EpisodeView], list[EpisodeView]]:
    """Return the views whose video was fitted: those of ``robot_episodes``, and those that gave only a camera pose."""
    robot_names = {source.name for source in robot_episodes}
    robot_views: list[EpisodeView] = []
    pose_views: list[EpisodeView] = []
    for result in results:
        for station in result.accepted:
            for source in station.fitted_episodes:
                views = robot_views if source.name in robot_names else pose_views
                views.append(EpisodeView(result.name, source))
    return robot_views, pose_views


def _fit_colours(
    mapping: Mapping, converter: ActionConverter, views: Sequence[EpisodeView]
) -> dict[str, tuple[float, ...]]:
    if not views:
        return {}
    views = sample_evenly(views, _COLOUR_VIEWS)
    frames_per_view = _COLOUR_FRAMES // len(views)
    frames = (frame for view in views for frame in render_frames(mapping, converter, view, frames_per_view))
    return estimate_link_colours(frames, converter.robot.link_names)


def _has_same_kinematics(mapping: Mapping, other: Mapping) -> bool:
    return mapping.robot == other.robot and all(
        (action.scale, action.offset) == (other_action.scale, other_action.offset)
        and abs(action.lag - other_action.lag) <= _MAX_LAG_CHANGE
        for action, other_action in zip(mapping.actions, other.actions)
    )


def _build_checked_converter(mapping: Mapping, episodes: Sequence[SourceEpisode]) -> ActionConverter:
    """Return the converter of ``mapping``, after checking the joint limits on a sample of ``episodes``."""
    converter = ActionConverter(mapping.build_robot(), mapping.actions, mapping.hold)
    causes = {}
    for source in sample_evenly(episodes, _LIMIT_CHECK_EPISODES):
        try:
            source.read_joints(converter)
        except MappingMismatchError as error:
            raise RefusedError(f"Nothing was written, as the calibrated joints exceed their limits. {error}") from None
        except InputError as error:  # a sensor spike that was within the uncertainty of the initial mapping
            causes[source.name] = str(error)
    if causes:
        raise UnreadableEpisodesError(causes)
    return converter
