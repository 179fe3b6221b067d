"""The analysis behind ``ioi inspect``: a recording's contents, its faults and a contact sheet of its mapping."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml

from ioi_lightning.config.settings import DataSettings, RecordingSettings
from ioi_lightning.errors import InputError
from ioi_lightning.recordings.calibration_coverage import (
    count_calibrated_episodes,
    explain_missing_calibration,
    is_mostly_calibrated,
)
from ioi_lightning.recordings.channel_order import CHANNEL_ORDER_NOTES
from ioi_lightning.recordings.episode import Episode, Footage, Recording
from ioi_lightning.recordings.faults import format_fault_notes
from ioi_lightning.recordings.formats import open_recording
from ioi_lightning.recordings.mapping import Mapping, load_mapping, parse_mapping
from ioi_lightning.recordings.mapping_draft import compute_signal_ranges, draft_mapping
from ioi_lightning.recordings.recorded_source import RecordedSource, resolve_mapping_name
from ioi_lightning.recordings.robot_types import infer_robot_name
from ioi_lightning.recordings.screening import shorten_paths
from ioi_lightning.recordings.selection import EpisodeSelection
from ioi_lightning.recordings.static_video import find_static_segments, get_sample_indices
from ioi_lightning.runtime.parallel import parallel_map

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass
class Inspection:
    """The summary of one recording. The fields are the keys of ``ioi inspect --json``."""

    path: str
    format: str
    episodes: int
    frames: int
    fps: float | None
    cameras: list[str]
    calibrated: list[str]
    splits: dict[str, int]
    tasks: dict[str, int]
    signals: dict[str, dict[str, float]]
    mapping: str | None
    notes: list[str]
    problems: list[str] = field(default_factory=list)
    draft: str | None = None


def inspect_recording(
    settings: RecordingSettings,
    robot: str | None = None,
    reader: str | None = None,
    with_contact_sheet: bool = False,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
) -> tuple[Inspection, Image | None, EpisodeSelection]:
    """Summarize a recording, and screen its selected episodes for faults as a run would.

    Args:
        robot: The robot to draft a mapping for, if the recording has no mapping.
        reader: The file of a custom reader.
        include: Patterns of the episode ids to screen. By default, all are screened.
        exclude: Patterns of the episode ids to omit.

    Returns:
        The summary, the contact sheet if one was requested and could be drawn, and the episode selection.
    """
    path, recording = open_recording(settings.path, reader, settings.cameras)
    episode_ids = [*(episode.id for episode in recording.episodes), *recording.unreadable]
    selection = EpisodeSelection(settings.path, episode_ids, include, exclude)
    inspection = _summarize_recording(settings, path, recording)
    inspection.notes += selection.format_notes()
    if inspection.mapping and robot and not settings.mapping:
        inspection.notes.append(f"The mapping {inspection.mapping} names the robot, so --robot is not used.")
    # An existing mapping is more specific than a draft for the same robot, so it takes precedence.
    if not inspection.mapping and (robot or recording.format != "robotwin"):
        robot = robot or infer_robot_name(recording.robot_type)
        inspection.draft = draft_mapping(recording.episodes, robot, recording.robot_type)
    recording = replace(
        recording,
        episodes=[episode for episode in recording.episodes if episode.id not in selection.omitted],
        unreadable={name: error for name, error in recording.unreadable.items() if name not in selection.omitted},
    )
    has_mapping = bool(inspection.mapping or robot)
    sheet = None
    screened_cameras: list[str] = []
    try:
        if with_contact_sheet and not has_mapping:
            raise InputError("A contact sheet needs a robot. Add --robot or --mapping.")
        if recording.episodes and (with_contact_sheet or inspection.mapping):
            draft = yaml.safe_load(inspection.draft or "")
            mapping = (
                load_mapping(inspection.mapping) if inspection.mapping else parse_mapping(draft, Path("the draft"))
            )
            if mapping.channel_order:
                inspection.notes = [note for note in inspection.notes if note not in CHANNEL_ORDER_NOTES.values()]
            sources = _open_cameras(recording, mapping, settings, reader, with_contact_sheet)
            screened_cameras = list(sources)
            for source in sources.values():
                _report_source(source, inspection)
            sheet = _draw_contact_sheet(sources) if with_contact_sheet else None
    except InputError as error:
        inspection.problems.append(str(error))
    for episode_id, message in _find_remaining_faults(recording, screened_cameras).items():
        inspection.problems.append(_format_problem(episode_id, shorten_paths(message, settings.path)))
    inspection.problems = list(dict.fromkeys(inspection.problems))
    inspection.notes = list(dict.fromkeys(inspection.notes))
    return inspection, sheet, selection


def _summarize_recording(settings: RecordingSettings, path: Path, recording: Recording) -> Inspection:
    episodes = recording.episodes
    return Inspection(
        path=settings.path,
        format=recording.format,
        episodes=len(episodes),
        frames=sum(episode.length for episode in episodes),
        fps=episodes[0].fps,
        cameras=recording.cameras,
        calibrated=[name for name, footage in episodes[0].cameras.items() if footage.calibration],
        splits=dict(Counter(episode.split for episode in episodes if episode.split)),
        tasks=dict(Counter(episode.task for episode in episodes if episode.task)),
        signals={name: limits._asdict() for name, limits in _read_signal_ranges(episodes).items()},
        mapping=resolve_mapping_name(path, recording, settings.mapping),
        notes=list(recording.notes),
    )


def _read_signal_ranges(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Return the signal ranges of the first episode whose table is readable."""
    for episode in episodes[:-1]:
        with suppress(InputError):
            return compute_signal_ranges(episode)
    return compute_signal_ranges(episodes[-1])


def _format_problem(episode_id: str, message: str) -> str:
    return f"{episode_id} is unusable: {message}"


def _is_downloaded(footage: Footage) -> bool:
    return footage.file.exists()


def _find_remaining_faults(recording: Recording, screened_cameras: Sequence[str]) -> dict[str, str]:
    """Return, by episode id, the read errors and the video faults of the cameras that no mapping has screened."""
    cameras = [camera for camera in recording.cameras if camera not in screened_cameras]
    messages = parallel_map(partial(_find_video_fault, cameras, not screened_cameras), recording.episodes)
    faults = dict(recording.unreadable)
    return faults | {episode.id: message for episode, message in zip(recording.episodes, messages) if message}


def _find_video_fault(cameras: Sequence[str], decode_frames: bool, episode: Episode) -> str | None:
    """Check the videos without a mapping. The robot's motion is unknown, so only a wholly static video is a fault."""
    try:
        for camera, footage in episode.cameras.items():
            if camera not in cameras:
                continue
            footage.validate()
            if not (decode_frames and episode.length and _is_downloaded(footage)):
                continue
            last_sample = get_sample_indices(episode.length)[-1]
            for segment in find_static_segments(footage, episode.length):
                if (segment.first, segment.last) == (0, last_sample) and _has_changing_signal(episode):
                    return f"{segment.describe(camera)}, while the signals change."
    except InputError as error:
        return str(error)
    return None


def _has_changing_signal(episode: Episode) -> bool:
    return any(np.ptp(values, axis=0).any() for values in episode.signals().values())


def _open_cameras(
    recording: Recording, mapping: Mapping, settings: RecordingSettings, reader: str | None, with_contact_sheet: bool
) -> dict[str, RecordedSource]:
    """Open a source for each selected camera, or for all by default. Only a contact sheet downloads a video."""
    from ioi_lightning.controls.contact_sheet import get_sheet_frame_size

    sources = {}
    for name in settings.cameras or mapping.cameras or recording.cameras:
        camera = recording.resolve_camera_name(name, settings.path)
        data = DataSettings(reader=reader)
        if with_contact_sheet:
            data = data.replace(size=get_sheet_frame_size(recording, camera))
        episodes = [
            episode
            for episode in recording.episodes
            if camera not in episode.cameras or _is_downloaded(episode.cameras[camera])
        ]
        if any(camera in episode.cameras for episode in episodes):
            downloaded = replace(recording, episodes=episodes, download=lambda cameras: None)
            sources[camera] = RecordedSource(downloaded, mapping, settings.replace(cameras=[camera]), data)
    return sources


def _report_source(source: RecordedSource, inspection: Inspection) -> None:
    """Add the warnings and the faults of ``source`` to ``inspection``."""
    inspection.notes += source.format_general_notes()
    inspection.problems += source.calibration_errors
    if source.rejection_reason:
        inspection.problems.append(source.rejection_reason.partition("\n")[0])
    inspection.problems += [_format_problem(name, fault.message) for name, fault in source.faults.items()]
    # A partial calibration is a valid result of 'ioi calibrate', so it is a warning and not a problem.
    if is_mostly_calibrated([source]):
        source.drop_episodes_without_pose()
        faults = {name: fault for name, fault in source.faults.items() if fault.kind == "no_camera_pose"}
        inspection.notes += format_fault_notes(faults)
    elif source.episodes_without_pose and count_calibrated_episodes(source):
        inspection.notes.append(explain_missing_calibration([source], [""]))


def _draw_contact_sheet(sources: dict[str, RecordedSource]) -> Image | None:
    from ioi_lightning.controls.contact_sheet import draw_contact_sheet

    usable = {camera: source for camera, source in sources.items() if source.episodes}
    return draw_contact_sheet(usable) if usable else None
