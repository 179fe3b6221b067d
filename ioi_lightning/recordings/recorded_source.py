"""A ``Source`` that reads the episodes of one recording through its mapping."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from ioi_lightning.config.settings import DataSettings, RecordingSettings
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.media.crop_resize import CropResize
from ioi_lightning.plugins.identity import compute_identity
from ioi_lightning.recordings.actions import ActionConverter, Signals
from ioi_lightning.recordings.calibration_coverage import has_recorded_pose
from ioi_lightning.recordings.camera_calibrations import CalibrationMismatchError, CameraCalibrations, resize_camera
from ioi_lightning.recordings.channel_order import apply_channel_order
from ioi_lightning.recordings.commands import check_commands, find_commanded_actions
from ioi_lightning.recordings.content_hash import compute_fingerprint
from ioi_lightning.recordings.end_effector_check import check_end_effector_positions
from ioi_lightning.recordings.episode import Episode, Recording
from ioi_lightning.recordings.faults import Fault, explain_rejection, format_fault_notes
from ioi_lightning.recordings.fingerprint import EpisodeFingerprint, Keyframes
from ioi_lightning.recordings.formats import format_skipped_notes, open_recording
from ioi_lightning.recordings.mapping import Mapping, load_mapping
from ioi_lightning.recordings.mapping_draft import check_arm_count
from ioi_lightning.recordings.provenance import Provenance, read_provenance
from ioi_lightning.recordings.screening import EpisodeSummary, Screening, shorten_paths
from ioi_lightning.recordings.selection import MAX_LISTED_EPISODES, EpisodeSelection
from ioi_lightning.recordings.signal_aliases import resolve_alias
from ioi_lightning.recordings.source import EpisodeData, EpisodeDigests, EpisodeInfo
from ioi_lightning.recordings.static_video import describe_static_video
from ioi_lightning.recordings.units import explain_wrong_units, format_default_unit_notes, summarize_values
from ioi_lightning.render.camera import Calibration
from ioi_lightning.runtime.files import require_file
from ioi_lightning.storage import cache, revisions

MAPPING_FILE = "ioi.yaml"
_MAX_CALIBRATION_CHECKS = 32


def resolve_mapping_name(path: Path, recording: Recording, requested: str | None) -> str | None:
    """Return ``requested``, or else the ``MAPPING_FILE`` in ``path``, or else the mapping that the format implies."""
    if requested == "libero" and recording.mapping == "libero_cartesian":  # This copy has no arm joints.
        return recording.mapping
    if requested:
        check_arm_count(requested, recording.episodes, path)
        return requested
    mapping_file = path / MAPPING_FILE
    return str(mapping_file) if mapping_file.exists() else recording.mapping


def open_recorded_source(
    recording_settings: RecordingSettings, settings: DataSettings, is_test_data: bool = False
) -> RecordedSource:
    """Open a recording with its mapping. Raises ``InputError`` if no mapping is specified or implied."""
    name = recording_settings.path
    mapping = load_mapping(recording_settings.mapping) if recording_settings.mapping else None
    cameras = recording_settings.cameras or (mapping.cameras if mapping else ())
    path, recording = open_recording(name, settings.reader, cameras)
    if mapping_name := resolve_mapping_name(path, recording, recording_settings.mapping):
        mapping = mapping if mapping and mapping_name == recording_settings.mapping else load_mapping(mapping_name)
        return RecordedSource(recording, mapping, recording_settings, settings, is_test_data)
    if recording.format == "robotwin":
        hint = "Pass the embodiment's directory, such as --mapping RoboTwin/assets/embodiments/aloha-agilex."
    else:
        hint = f"Draft a mapping with 'ioi inspect {shlex.quote(name)} --robot URDF', and pass it with --mapping."
        if resolve_alias(_read_any_signals(recording.episodes), "left_arm"):
            hint += (
                " For RoboTwin, pass the embodiment's directory: --mapping RoboTwin/assets/embodiments/aloha-agilex."
            )
    raise InputError(f"{name} does not record its robot and units. {hint}")


def _read_any_signals(episodes: Sequence[Episode]) -> Signals:
    """Return the signals of the first of ``episodes`` whose table is readable."""
    for episode in episodes[:-1]:
        with suppress(InputError):
            return episode.signals()
    return episodes[-1].signals()


def select_cameras(recording: Recording, requested: Sequence[str], location: str) -> tuple[str, ...]:
    """Return the full names of the ``requested`` cameras. The default is the scene camera or the only camera.

    There is no default among several other cameras, because the first one may be mounted on a wrist.
    """
    names = requested or [name for name in recording.scene_cameras if name in recording.cameras]
    if not names and len(recording.cameras) > 1:
        raise InputError(
            f"{location} has the cameras {format_list(recording.cameras)}. Choose with --camera NAME, or with "
            "'cameras' in the mapping. 'ioi inspect' shows a frame from each."
        )
    return tuple(recording.resolve_camera_name(name, location) for name in names or recording.cameras)


class RecordedSource:
    """The selected episodes of ``recording`` that pass validation. See ``Source`` for the interface.

    Args:
        is_test_data: Whether the recording is in ``data.test_path``.
    """

    def __init__(
        self,
        recording: Recording,
        mapping: Mapping,
        recording_settings: RecordingSettings,
        settings: DataSettings,
        is_test_data: bool = False,
    ) -> None:
        self.name = recording_settings.path
        self._recording = recording = apply_channel_order(recording, mapping.channel_order)
        self._mapping = mapping
        self._settings = settings
        self._requested_cameras = recording_settings.cameras or mapping.cameras
        self.cameras = select_cameras(recording, self._requested_cameras, self.name)
        self._calibrations = CameraCalibrations(recording, mapping, self.name, self.cameras)
        self._crop_resize = CropResize(self._compute_tile_size(), settings.crop)
        self._episodes_with_video = [episode for episode in recording.episodes if self._has_video(episode)]
        if not self._episodes_with_video:
            raise InputError(
                f"{self.name}: no episode has all of the cameras {format_list(self.cameras)}. Select fewer."
            )

        robot = mapping.build_robot(settings.render.max_faces)
        self._state_converter = ActionConverter(robot, mapping.actions, mapping.hold)
        self._converter = self._state_converter
        if settings.commanded:
            signals = _read_any_signals(self._episodes_with_video)
            commanded_actions = find_commanded_actions(recording, mapping.actions, signals, self.name)
            self._converter = ActionConverter(robot, commanded_actions, mapping.hold)
        selectors = [selector for action in self._converter.actions for selector in action.read or action.joints]
        self.signal_names = tuple(dict.fromkeys(selector.partition("[")[0] for selector in selectors))
        self.embodiment = self._converter.embodiment
        self.workspace = None if mapping.workspace is None else np.array(mapping.workspace)
        reader_identity = compute_identity(Path(settings.reader)) if settings.reader else settings.reader
        self._reader_version = [revisions.RECORDINGS, reader_identity]

        episode_ids = [*(episode.id for episode in recording.episodes), *recording.unreadable]
        self.selection = EpisodeSelection(self.name, episode_ids, settings.include, settings.exclude, is_test_data)
        selected = [episode for episode in self._episodes_with_video if episode.id not in self.selection.omitted]
        screening = self._screen_episodes(selected)
        self._summaries = screening.summaries
        self._value_summaries = [summary.value_summaries for summary in self._summaries.values()]
        self.faults = self._collect_faults(screening)
        usable = [episode for episode in selected if episode.id not in self.faults]
        errors = {camera: self._find_calibration_error(camera, usable) for camera in self.cameras}
        self.calibration_errors = [
            f"The calibration of camera {camera} cannot be used: {error}" for camera, error in errors.items() if error
        ]
        self._set_episodes(usable)
        self.rejection_reason = self._explain_wrong_units() or explain_rejection(
            self.name, self.faults, len(self.episodes) + len(self.faults)
        )
        """An error message if the units are wrong or too many episodes are unusable, or else None."""
        if not self.rejection_reason:
            screening.save_faults()

    @property
    def aspect_ratio(self) -> float:
        """The width divided by the height of the first episode's frames, after cropping and tiling."""
        left, top, right, bottom = self._settings.crop or (0, 0, 1, 1)
        episode = (self._episodes or self._episodes_with_video)[0]
        frames = [next(iter(episode.cameras[camera].read(range(1)))) for camera in self.cameras]
        return sum(frame.shape[1] / frame.shape[0] for frame in frames) * (right - left) / (bottom - top)

    @cached_property
    def provenance(self) -> Provenance:
        """The episodes from which the calibration or the generated video was made."""
        return read_provenance(self.name, self._recording, self._mapping)

    @cached_property
    def digests(self) -> list[EpisodeDigests]:
        """One for each episode."""
        return [self._compute_digests(episode) for episode in self._episodes]

    @cached_property
    def fingerprints(self) -> list[EpisodeFingerprint]:
        """One for each episode."""
        summaries = {episode.id: self._summaries[episode.id] for episode in self._episodes}
        return [
            EpisodeFingerprint(
                name=name, signals=summary.signals_digest, frames=summary.frames_digest, keyframes=summary.keyframes
            )
            for name, summary in summaries.items()
        ]

    def validate_episode(self, index: int) -> None:
        """Raise ``InputError`` if episode ``index`` fails a check that needs no decoding."""
        self._check_episode(self._episodes[index])

    def read_trajectory(self, index: int) -> np.ndarray:
        """Return the joints (T, J) of every recorded frame, regardless of ``data.commanded``."""
        return self._compute_joints(self._episodes[index], self._state_converter)

    def read_joints(self, index: int) -> np.ndarray:
        """Return the joints (T, J) at ``data.frame_stride``. They are the commands if ``data.commanded`` is set."""
        return self._compute_joints(self._episodes[index], self._converter)[:: self._settings.frame_stride]

    def read_episode(self, index: int) -> EpisodeData:
        """Return episode ``index`` at the model's size and frame rate. Frames are decoded lazily."""
        episode = self._episodes[index]
        calibration = self._read_calibration(episode) if self.calibrated else None
        return EpisodeData(self._read_frames(episode), self.read_joints(index), calibration)

    def drop_episodes_without_pose(self) -> None:
        """Omit the episodes that the calibration does not cover. Call it before ``digests`` is read."""
        fault = Fault("no_camera_pose", f"the calibration has no camera pose for {' or '.join(self.cameras)}.")
        self.faults |= dict.fromkeys(self.episodes_without_pose, fault)
        self._set_episodes(self._episodes)

    def format_general_notes(self) -> list[str]:
        """Return the warnings other than those about excluded and unusable episodes."""
        recording = self._recording
        ids_without_video = [episode.id for episode in recording.episodes if not self._has_video(episode)]
        cause = f"episode(s) without frames from {format_list(self.cameras)}"
        notes = recording.notes + format_skipped_notes(cause, ids_without_video, MAX_LISTED_EPISODES)
        if len(recording.cameras) > 1 and not self._requested_cameras:
            notes.append(f"Of the cameras {format_list(recording.cameras)}, this uses {self.cameras[0]}.")
        if undriven := self._converter.undriven_joints:
            notes.append(f"The mapping does not drive {format_list(undriven)}, which will be drawn at rest.")
        notes += format_default_unit_notes(self._mapping.actions, self._value_summaries, recording.robot_type)
        if self._summaries and all(summary.commands_equal_joints for summary in self._summaries.values()):
            notes.append(
                "Each command equals the next row's joints, so data.commanded changes nothing. Either the joints are "
                "commands too, as in RoboTwin, or the commands were derived from measurements and reveal contacts."
            )
        return notes

    def _explain_wrong_units(self) -> str | None:
        cause = explain_wrong_units(self._mapping.actions, self.embodiment, self._value_summaries)
        return cause and f"{self.name}: {cause}"

    def _find_calibration_error(self, camera: str, episodes: list[Episode]) -> CalibrationMismatchError | None:
        """Return the first episode's error if the calibration fits none of the first calibrated ``episodes``."""
        errors = []
        for episode in [episode for episode in episodes if self._has_pose(camera, episode)][:_MAX_CALIBRATION_CHECKS]:
            summary = self._summaries[episode.id]
            keyframes = Keyframes.decode(summary.keyframes)
            try:
                self._calibrations.check_episode(
                    camera, episode, summary.frame_sizes[camera], self.embodiment, keyframes
                )
            except CalibrationMismatchError as error:
                errors.append(error)
            else:
                return None
        return next(iter(errors), None)

    def _compute_tile_size(self) -> tuple[int, int]:
        height, width = self._settings.size
        camera_count = len(self.cameras)
        if width % camera_count:
            raise InputError(
                f"The width of data.size, {width}, is not divisible by the {camera_count} cameras. "
                f"Try {[height, height * camera_count]}."
            )
        return height, width // camera_count

    def _screen_episodes(self, episodes: list[Episode]) -> Screening:
        self._recording.download(self.cameras)
        mapping = self._mapping.to_dict()
        conversion = ([mapping["actions"], mapping["hold"], mapping["channel_order"]], self._settings.commanded)
        metadata = cache.digest_files(map(require_file, self._recording.metadata))
        kinematics = repr(self.embodiment.robot.description.joints)  # No check depends on the meshes.
        context = cache.compute_digest(self._reader_version, conversion, kinematics, metadata, self.cameras)
        return Screening(self.name, episodes, self.cameras, context, self._summarize_episode)

    def _summarize_episode(self, episode: Episode, video_hashes: list[str]) -> EpisodeSummary:
        """Check and fingerprint ``episode``. Raises ``InputError`` if it is damaged or contradicts the mapping."""
        trajectory = self._check_episode(episode)
        # The fingerprint ignores data.commanded, so that the setting does not move an episode to another split.
        fingerprint = compute_fingerprint(episode, self.cameras, self._state_converter)
        joints = self._compute_joints(episode, self._converter)
        has_commands = list(self._converter.actions) != list(self._mapping.actions)
        if has_commands:
            check_commands(trajectory, joints, self.embodiment, _format_location(episode))
        signals = episode.signals()
        values = [self._state_converter.read_values(action, signals, episode.file) for action in self._mapping.actions]
        return EpisodeSummary(
            signals_digest=fingerprint.signals,
            frames_digest=fingerprint.frames,
            # The last digits of inverse kinematics depend on the machine. Adding 0 converts -0.0 to 0.0.
            joints_digest=cache.digest_bytes((joints.round(5) + 0).tobytes()),
            keyframes=fingerprint.keyframes,
            video_hashes=video_hashes,
            cameras_with_pose=[camera for camera in self.cameras if has_recorded_pose(episode.cameras[camera])],
            static_video=describe_static_video(episode, self.cameras, self.embodiment, trajectory),
            frame_sizes={
                camera: list(next(iter(episode.cameras[camera].read(range(1)))).shape[:2]) for camera in self.cameras
            },
            value_summaries=list(map(summarize_values, values)),
            commands_equal_joints=has_commands and np.allclose(joints[1:], trajectory[1:], rtol=0, atol=1e-6),
        )

    def _check_episode(self, episode: Episode) -> np.ndarray:
        """Run the checks that decode no frame, and return the joints (T, J)."""
        trajectory = self._compute_joints(episode, self._state_converter)
        check_end_effector_positions(episode, self.embodiment, trajectory)
        for camera in self.cameras:
            episode.cameras[camera].validate()
        return trajectory

    def _collect_faults(self, screening: Screening) -> dict[str, Fault]:
        faults = dict(screening.faults)
        for episode_id, message in self._recording.unreadable.items():
            faults[episode_id] = Fault("damaged", shorten_paths(message, self.name))
        for episode_id, summary in screening.summaries.items():
            if summary.static_video and not self._settings.keep_static_video:
                faults[episode_id] = Fault("static_video", summary.static_video)
        selected_ids = [name for name in self.selection.episode_ids if name not in self.selection.omitted]
        return {episode_id: faults[episode_id] for episode_id in selected_ids if episode_id in faults}

    def _set_episodes(self, candidates: list[Episode]) -> None:
        """Keep the ``candidates`` that have no fault, and update the attributes that depend on the episode list."""
        self._episodes = [episode for episode in candidates if episode.id not in self.faults]
        self.episodes = [self._make_episode_info(episode) for episode in self._episodes]
        self.episodes_without_pose = [episode.id for episode in self._episodes if not self._has_camera_pose(episode)]
        self.calibrated = not self.episodes_without_pose
        self.notes = self.format_general_notes() + self.calibration_errors
        self.notes += self.selection.format_notes() + format_fault_notes(self.faults)

    def _make_episode_info(self, episode: Episode) -> EpisodeInfo:
        fps = episode.fps / self._settings.frame_stride if episode.fps else episode.fps
        frame_count = len(self._get_frame_indices(episode))
        return EpisodeInfo(episode.id, episode.task, episode.instruction, episode.split, frame_count, fps=fps)

    def _has_video(self, episode: Episode) -> bool:
        return episode.length > 0 and all(camera in episode.cameras for camera in self.cameras)

    def _has_camera_pose(self, episode: Episode) -> bool:
        return not self.calibration_errors and all(self._has_pose(camera, episode) for camera in self.cameras)

    def _has_pose(self, camera: str, episode: Episode) -> bool:
        is_recorded = camera in self._summaries[episode.id].cameras_with_pose
        return is_recorded or self._calibrations.get_fixed_camera(camera, episode) is not None

    def _get_frame_indices(self, episode: Episode) -> range:
        return range(0, episode.length, self._settings.frame_stride)

    def _compute_digests(self, episode: Episode) -> EpisodeDigests:
        summary = self._summaries[episode.id]
        content = cache.compute_digest(
            self._reader_version,
            summary.video_hashes,
            summary.frames_digest,
            summary.joints_digest,
            self._settings.size,
            self._settings.crop,
            self._settings.frame_stride,
        )
        camera_dicts = []
        for camera in self.cameras:
            fixed_camera = self._calibrations.get_fixed_camera(camera, episode)
            if fixed_camera and self.calibrated:
                fixed_camera = resize_camera(fixed_camera, summary.frame_sizes[camera])
            camera_dicts.append(fixed_camera and fixed_camera.model_dump(mode="json", exclude={"size"}))
        return EpisodeDigests(
            signals=summary.signals_digest,
            frames=summary.frames_digest,
            content=content,
            calibration=cache.compute_digest(camera_dicts, self.calibrated),
            seed=int(summary.signals_digest[:4] + summary.frames_digest[:4], 16),
        )

    def _compute_joints(self, episode: Episode, converter: ActionConverter) -> np.ndarray:
        """Return the joints (T, J) of every recorded row."""
        location = _format_location(episode)
        joints = converter(episode.signals(), location)
        if len(joints) != episode.length:
            raise InputError(
                f"{location} has {len(joints)} rows of joints for {episode.length} frames. Provide one row per frame."
            )
        return joints

    def _read_frames(self, episode: Episode) -> Iterator[np.ndarray]:
        videos = [episode.cameras[camera].read(self._get_frame_indices(episode)) for camera in self.cameras]
        try:
            for tiles in zip(*videos, strict=True):
                yield np.concatenate([self._crop_resize.transform_frame(tile) for tile in tiles], 1)
        except InputError as error:  # Screening decodes only a sample of the frames.
            pattern = shlex.quote(f"{Path(self.name).absolute().name}/{episode.id}")
            raise InputError(f"{error} To skip the episode, add --exclude {pattern}.") from None

    def _read_calibration(self, episode: Episode) -> Calibration:
        intrinsics, extrinsics = zip(*(self._read_camera_matrices(camera, episode) for camera in self.cameras))
        stride = self._settings.frame_stride
        return Calibration(np.stack(intrinsics, 1)[::stride], np.stack(extrinsics, 1)[::stride])

    def _read_camera_matrices(self, camera: str, episode: Episode) -> tuple[np.ndarray, np.ndarray]:
        """Return the intrinsics (T, 3, 3) of the cropped and resized frames, and ``camera_from_world`` (T, 4, 4)."""
        height, width = self._summaries[episode.id].frame_sizes[camera]
        try:
            intrinsics, extrinsics = self._calibrations.read_matrices(camera, episode, (height, width))
        except CalibrationMismatchError as error:
            raise InputError(
                f"{_format_location(episode)}: the calibration of {camera} cannot be used: {error}"
            ) from None
        return self._crop_resize.transform_intrinsics(intrinsics, (height, width)), extrinsics


def _format_location(episode: Episode) -> str:
    return f"{episode.file} (episode {episode.id})"
