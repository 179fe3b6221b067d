"""Formats the results of a calibration as lines of text."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ioi_lightning.calibration.camera_fitter import AcceptedStation, CameraResult
from ioi_lightning.calibration.episodes import SourceEpisode
from ioi_lightning.calibration.free_parameters import FreeParameters
from ioi_lightning.calibration.identifiability import Undecided
from ioi_lightning.calibration.parameters import Prior, RobotCorrection
from ioi_lightning.errors import format_list
from ioi_lightning.recordings.mapping import Mapping

_MAX_LINES = 24
_MIN_REPORTED_CHANGE = 1e-4
"""In radians or metres."""


def describe_camera(result: CameraResult) -> list[str]:
    """Describe the accepted and the rejected stations of one camera."""
    accepted_count = result.accepted_episode_count
    total_count = accepted_count + sum(len(station.episodes) for station in result.rejected)
    episodes_by_reason: dict[str, list[SourceEpisode]] = defaultdict(list)
    for rejected in result.rejected:
        episodes_by_reason[rejected.reason] += rejected.episodes
    first_hint = next((station.hint for station in result.rejected if station.hint), "")
    hints = [f"  {line}" for line in first_hint.splitlines()]
    if not accepted_count and len(episodes_by_reason) == 1:
        return [f"Camera {result.name} is rejected: {result.rejected[0].reason}.", *hints]
    if len(result.accepted) == 1 and not result.rejected:
        lines = [f"Camera {result.name} has one pose in all {total_count} episode(s)."]
        lines.append(f"  {_format_statistics(result.accepted[0])}")
    else:
        lines = [f"Camera {result.name} moved, and is calibrated for {accepted_count} of {total_count} episodes."]
        lines += _truncate(
            [f"  {_format_names(station.episodes, 2)}: {_format_statistics(station)}" for station in result.accepted]
        )
        lines += _truncate(
            [
                f"  {_format_names(episodes, 2)}: rejected, because {reason}."
                for reason, episodes in episodes_by_reason.items()
            ]
        )
    distortion_error = max((station.distortion_error for station in result.accepted), default=0)
    if distortion_error >= 1:
        lines.append(
            f"  Its lens has radial distortion. The closest pinhole camera is written, with an error of "
            f"{distortion_error:.0f} pixels. Its orientation and principal point differ from the true ones."
        )
    return lines + hints


def _format_names(episodes: Sequence[SourceEpisode], max_count: int) -> str:
    return format_list([source.name for source in episodes], max_count)


def _format_statistics(station: AcceptedStation) -> str:
    report = station.report
    return (
        f"median reprojection error {report.median_error:.1f} pixels on {report.held_out_track_count} held-out tracks; "
        f"{report.edge_inlier_ratio:.0%} of the outline on edges; focal length {station.camera.intrinsics[0]:.0f}."
    )


def _truncate(lines: list[str]) -> list[str]:
    omitted_count = len(lines) - _MAX_LINES
    return [*lines[:_MAX_LINES], f"  And {omitted_count} more."] if omitted_count > 0 else lines


def describe_robot(parameters: FreeParameters, posterior: Prior) -> list[str]:
    """Describe each joint, base pose and lag that the calibration changed."""
    body = parameters.body
    correction = posterior.correction
    names = body.embodiment.joint_names
    lines = []
    for name, gain, offset, is_revolute in zip(names, correction.gain, correction.offset, body.is_revolute):
        if changes := _list_joint_changes(gain, offset, is_revolute):
            lines.append(f"Joint {name}: {', and '.join(changes)}.")
    for link, pose_vector, std in zip(body.base_links, correction.bases, posterior.base_std):
        name = body.embodiment.robot.link_names[link]
        if std.any():
            lines.append(f"No calibrated camera shows the robot arm on {name}, so its base pose is uncertain.")
        elif np.abs(pose_vector).max() > _MIN_REPORTED_CHANGE:
            degrees = np.degrees(np.linalg.norm(pose_vector[:3]))
            centimetres = 100 * np.linalg.norm(pose_vector[3:])
            lines.append(f"Base {name}: translated by {centimetres:.1f} cm, and rotated by {degrees:.0f} degrees.")
    if abs(correction.lag) >= 0.005:
        direction = "later" if correction.lag > 0 else "earlier"
        lines.append(f"The video is {abs(correction.lag):.3g} frame(s) {direction} than the recorded joints.")
    return lines


def _list_joint_changes(gain: float, offset: float, is_revolute: bool) -> list[str]:
    changes = []
    if gain < 0:
        changes.append("its sign is reversed")
    if abs(abs(gain) - 1) > 0.005:
        changes.append(f"its range is scaled by {abs(gain):.2f}")
    if gain < 0:
        changes.append("its offset is estimated again")
    elif abs(offset) > _MIN_REPORTED_CHANGE:
        amount = f"{np.degrees(offset):+.1f} degrees" if is_revolute else f"{1000 * offset:+.1f} mm"
        changes.append(f"its offset changes by {amount}")
    return changes


def describe_undecided(parameters: FreeParameters, correction: RobotCorrection, undecided: Undecided) -> list[str]:
    """Describe each joint with a value that was free, but that the video did not determine."""
    prior = parameters.build_robot_prior()
    lines = []
    for joint in np.flatnonzero(parameters.is_joint_free):
        flags = {
            "sign": undecided.sign[joint],
            "range": undecided.range[joint] and prior.gain_std[joint] > 0,
            "offset": undecided.offset[joint],
        }
        quantities = [quantity for quantity, is_undecided in flags.items() if is_undecided]
        if not quantities:
            continue
        outcome = "which is unchanged" if len(quantities) == 1 else "which are unchanged"
        is_offset_changed = correction.gain[joint] > 0 and abs(correction.offset[joint]) > _MIN_REPORTED_CHANGE
        if undecided.offset[joint] and is_offset_changed:
            outcome = "and the offset was changed only to bring the joint within its limits"
        name = parameters.body.embodiment.joint_names[joint]
        lines.append(
            f"Joint {name} is undecided: the video does not determine its {' or '.join(quantities)}, {outcome}."
        )
    return lines


def describe_episodes(
    mapping: Mapping, robot_episodes: Sequence[SourceEpisode], episodes: Sequence[SourceEpisode]
) -> list[str]:
    """Describe the episodes that ``mapping`` was fitted on, and those for which it lacks a camera."""
    lines = [f"The robot was fitted on {len(robot_episodes)} of {len(episodes)} episode(s). No table tests on those."]
    if (inherited_count := len(mapping.fitted_on.robot) - len(robot_episodes)) > 0:
        lines.append(f"No table tests on {inherited_count} more, on which the initial mapping was fitted.")
    if pose_count := len(mapping.fitted_on.camera_pose):
        lines.append(f"For {pose_count} other episode(s), only the camera was fitted on their own video.")
    uncalibrated = [source for source in episodes if not _is_calibrated(mapping, source)]
    if uncalibrated:
        lines.append(
            f"{len(uncalibrated)} episode(s) have no camera, so tables exclude them: {_format_names(uncalibrated, 4)}."
        )
    return lines


def _is_calibrated(mapping: Mapping, source: SourceEpisode) -> bool:
    return all(
        mapping.get_fixed_camera(camera, source.episode.id, source.recording_path) is not None
        for camera in mapping.cameras
    )


def describe_unreadable(causes: dict[str, str]) -> list[str]:
    """Name each excluded episode with its cause. ``causes`` has the error messages by ``SourceEpisode.name``."""
    if not causes:
        return []
    lines = [f"  {name}: {cause}" for name, cause in causes.items()]
    return [f"{len(causes)} episode(s) are unreadable, and were excluded:", *_truncate(lines)]
