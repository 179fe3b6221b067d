"""The schema of mapping files, which specify a recording's robot and how its signals convert to joint positions."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from ioi_lightning.config.base import StrictModel
from ioi_lightning.config.yaml_loading import read_yaml
from ioi_lightning.errors import InputError, make_unknown_name_error
from ioi_lightning.recordings.fingerprint import EpisodeFingerprint
from ioi_lightning.robot.bundled import find_urdf
from ioi_lightning.robot.loading import read_description
from ioi_lightning.robot.robot import MAX_FACES, Robot
from ioi_lightning.robot.urdf import RobotDescription

BUNDLED_MAPPINGS_DIRECTORY = Path(__file__).parent / "mappings"
MAX_LAG = 1000
_WORLD_LINK = "mapping_world"

Vector3 = tuple[float, float, float]
RotationFormat = Literal[
    "fixed_xyz", "fixed_zyx", "moving_xyz", "moving_zyx", "axis_angle", "quat_wxyz", "quat_xyzw", "columns_6d"
]


def _ensure_sequence(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _expand_name_ranges(value: Any) -> Any:
    """Expand each name such as ``joint1..3`` to joint1, joint2 and joint3."""
    names = []
    for name in _ensure_sequence(value):
        if match := re.fullmatch(r"(.*?)(\d{1,3})\.\.(\d{1,3})", str(name)):
            names += [f"{match[1]}{number}" for number in range(int(match[2]), int(match[3]) + 1)]
        else:
            names.append(name)
    return names


Names = Annotated[tuple[str, ...], BeforeValidator(_expand_name_ranges)]
PerColumn = Annotated[tuple[float, ...], BeforeValidator(_ensure_sequence)]


class Placement(StrictModel):
    """A pose relative to a parent frame, as in a URDF's <origin>."""

    xyz: Vector3 = (0, 0, 0)
    """The translation, in metres."""
    rpy: Vector3 = (0, 0, 0)
    """Roll, pitch and yaw about the fixed x, y and z axes, in radians."""


class RobotPart(Placement):
    """One URDF or MJCF file of a robot, and its pose relative to ``parent``."""

    urdf: str
    """The name of a bundled robot or gripper, or a path relative to the mapping file."""
    prefix: str = ""
    """Prepended to the names of the part's links and joints."""
    parent: str | None = None
    """The link of an earlier part to which this one is fixed. The default is the world frame."""
    without: Names = ()
    """Links to remove together with their descendants, such as a gripper that another part replaces."""

    def load_description(self) -> RobotDescription:
        """Parse ``urdf``, and remove the subtrees that ``without`` names."""
        description = read_description(Path(self.urdf))
        for link in self.without:
            if not description.get_joint_path(link):
                raise InputError(f"'without' names {link}, which is the root of {self.urdf}. Remove the part instead.")
        joints = tuple(
            joint
            for joint in description.joints
            if not any(ancestor.child in self.without for ancestor in description.get_joint_path(joint.child))
        )
        link_names = {*description.roots, *(joint.child for joint in joints)}
        links = {name: visuals for name, visuals in description.links.items() if name in link_names}
        return RobotDescription(links, joints, description.notes)


class Action(StrictModel):
    """The conversion of recorded signals to the positions of ``joints``, or to the pose of ``link``."""

    read: Names = ()
    """Signals or their columns, as in ``state``, ``state[6]`` or ``state[0:6]``. The default is ``joints``."""
    commanded: Names = ()
    """Replaces ``read`` if ``data.commanded`` is set. The default is the matching columns of ``action``."""
    joints: Names = ()
    """The joints to drive, one for each column. ``joint1..7`` expands to seven names."""
    units: Literal["radians", "degrees", "metres", "millimetres"] | None = None
    """The units of the recorded values. For a pose, those of its position."""
    span: tuple[float, float] | None = None
    """An alternative to ``units``: the range of recorded values that is mapped linearly to ``onto``."""
    onto: tuple[float, float] | Literal["limits"] = "limits"
    """The target range of ``span``, in radians or metres. The default is each joint's limits."""
    scale: PerColumn = (1.0,)
    """Multiplies the values after unit conversion. One number, or one for each joint."""
    offset: PerColumn = (0.0,)
    """Added after ``scale``, in radians or metres. One number, or one for each joint."""
    clamp: bool = False
    """Whether to clamp the result to the joint limits."""
    leads: Literal[0, 1] | None = None
    """1 if row k is the action that leads to frame k + 1, and 0 if it corresponds to frame k."""
    lag: float = Field(default=0.0, ge=-MAX_LAG, le=MAX_LAG)
    """The video's delay in frames: frame k shows row k - lag. Fractional rows are interpolated."""
    exact: bool = False
    """Whether the signs and zero offsets are known, so that ``ioi calibrate`` does not fit them."""
    delta: bool = False
    """Whether the values are increments, which are integrated from ``start``. Requires ``leads``."""
    start: str | tuple[float, ...] | None = None
    """The joint positions at frame 0 in radians or metres, or a signal whose first row contains them."""
    link: str | None = None
    """If set, the signal is this link's world pose (position, then rotation), solved by inverse kinematics."""
    rotation: RotationFormat | None = None
    """The representation of a pose's rotation. ``fixed`` and ``moving`` are extrinsic and intrinsic Euler angles."""
    angles: Literal["radians", "degrees"] = "radians"
    """The units of a pose's Euler angles or rotation vector."""
    tool: Placement = Placement()
    """The pose of the recorded frame in the frame of ``link``."""
    bases: tuple[Vector3, ...] = ()
    """Positions in metres, one of which is the world origin in the frame of an episode's poses. Requires ``start``."""
    tolerance: tuple[float, float] = (0.001, 0.01)
    """The largest accepted residual of inverse kinematics, in metres and radians."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.link:
            if not self.read or not self.rotation or self.units not in ("metres", "millimetres"):
                raise ValueError("a pose needs 'read', 'rotation', and 'units' of metres or millimetres.")
            joint_keys = {"joints", "span", "onto", "scale", "offset", "clamp", "delta"}
            if invalid_keys := self.model_fields_set & joint_keys:
                raise ValueError(f"'{min(invalid_keys)}' does not apply to a pose. Remove it.")
            if self.bases and self.start is None:
                raise ValueError("'bases' needs 'start', from which each episode's base is identified.")
        elif self.bases:
            raise ValueError("'bases' applies only to a pose. Remove it.")
        elif not self.joints:
            raise ValueError("specify the 'joints' that this signal drives, or the 'link' whose pose it is.")
        elif (self.units is None) == (self.span is None):
            raise ValueError(
                "declare either 'units' (radians, degrees, metres, millimetres) or a 'span' of recorded values."
            )
        elif self.span and (self.span[0] == self.span[1] or self.delta):
            raise ValueError("'span' needs two different values, and does not apply to deltas.")
        elif self.delta and (self.start is None or self.leads is None or any(self.offset)):
            raise ValueError(
                "deltas need 'start', and 'leads' (1 if row k moves frame k to k + 1, else 0), and take no 'offset'."
            )
        elif not {len(self.scale), len(self.offset)} <= {1, len(self.joints)}:
            raise ValueError(f"'scale' and 'offset' take one number, or one for each of the {len(self.joints)} joints.")
        return self


class FixedCamera(StrictModel):
    """The calibration of a stationary pinhole camera."""

    intrinsics: tuple[float, float, float, float]
    """fx, fy, cx and cy, in pixels of a frame of ``size``."""
    size: tuple[PositiveInt, PositiveInt] | None = None
    """The height and width of the frames that were calibrated. The default is the size of the recorded frames."""
    camera_from_world: tuple[tuple[float, float, float, float], ...] = Field(min_length=3, max_length=4)
    """The extrinsic matrix, 3 x 4 or 4 x 4, in metres and OpenCV's convention (x right, y down, z forward)."""


class CameraStation(FixedCamera):
    """A camera's calibration for a subset of the episodes."""

    episodes: tuple[str, ...] = Field(min_length=1)
    """The ids of the episodes to which it applies."""
    recording: str | None = None
    """A suffix of the recording's path or hub id, since episode ids repeat across recordings. The default is any."""

    def matches_recording(self, recording: str) -> bool:
        """Return whether this station applies to the path or hub id ``recording``."""
        path = Path(os.path.normpath(Path(recording).expanduser().absolute())).as_posix()
        return self.recording is None or f"/{path}".endswith(f"/{self.recording}")


class MovedCamera(StrictModel):
    """The calibration of a camera that was moved between episodes."""

    stations: tuple[CameraStation, ...] = Field(min_length=1)
    """One calibration for each pose of the camera."""


class CalibrationEpisodes(StrictModel):
    """The episodes whose video ``ioi calibrate`` used."""

    robot: tuple[EpisodeFingerprint, ...] = ()
    """Used to fit the joints' signs and offsets, the lag, the colours and the first camera pose. Never tested on."""
    camera_pose: tuple[EpisodeFingerprint, ...] = ()
    """Used only to fit the pose of a camera that had moved. A report states if one of them is in the test split."""


def _parse_camera(value: Any) -> Any:
    """Select the class by the key ``stations``, so that a validation error describes only the intended form."""
    if not isinstance(value, dict):
        return value
    camera_class = MovedCamera if "stations" in value else FixedCamera
    return camera_class.model_validate(value)


def _expand_part_names(value: Any) -> Any:
    return [{"urdf": part} if isinstance(part, str) else part for part in _ensure_sequence(value)]


class Mapping(StrictModel):
    """A recording's robot, the conversion of its signals to joint positions, and its camera calibration."""

    robot: Annotated[tuple[RobotPart, ...], BeforeValidator(_expand_part_names)]
    """A bundled robot's name, the path of a URDF or MJCF file, or a list of parts."""
    actions: tuple[Action, ...] = Field(min_length=1)
    """The conversions from signals to joints. Their order is the order of the model's joints."""
    draw: Names = ("*",)
    """Glob patterns that select the links to draw."""
    colours: dict[str, Vector3] = Field(default_factory=dict)
    """RGB in [0, 1] for the links that match each glob pattern. The last match takes precedence."""
    hold: dict[str, float] = Field(default_factory=dict)
    """Constant positions, in radians or metres, of joints that no action drives."""
    cameras: Names = ()
    """The cameras to use, unless ``data.cameras`` is set."""
    channel_order: Literal["rgb", "bgr"] | None = None
    """``bgr`` if the files store red and blue exchanged. The default depends on the program that wrote them."""
    calibration: dict[str, Annotated[FixedCamera | MovedCamera, BeforeValidator(_parse_camera)]] = Field(
        default_factory=dict
    )
    """Intrinsics and extrinsics by camera name. They override those in the recording."""
    workspace: tuple[Vector3, Vector3] | None = None
    """The lower and upper corner of the orthographic views, in metres. The default bounds the training motion."""
    fitted_on: CalibrationEpisodes = CalibrationEpisodes()
    """The episodes that ``ioi calibrate`` used to fit this mapping."""

    @model_validator(mode="after")
    def _check_workspace(self) -> Self:
        if self.workspace and any(lower >= upper for lower, upper in zip(*self.workspace)):
            raise ValueError("workspace must be the lower corner, then the upper corner.")
        return self

    def get_fixed_camera(self, camera: str, episode_id: str, recording: str | None = None) -> FixedCamera | None:
        """Return the entry of ``calibration[camera]`` that applies to an episode, or None if there is none.

        Args:
            recording: The path or hub id of the episode's recording. If None, stations of any recording match.
        """
        calibration = self.calibration.get(camera)
        if not isinstance(calibration, MovedCamera):
            return calibration
        stations = [station for station in calibration.stations if episode_id in station.episodes]
        if recording is not None:
            stations = [station for station in stations if station.matches_recording(recording)]
        if len(stations) > 1:
            raise InputError(
                f"The mapping has {len(stations)} stations of {camera} for episode {episode_id}. Keep only one."
            )
        return stations[0] if stations else None

    def build_robot(self, max_faces: int = MAX_FACES) -> Robot:
        """Assemble the parts into one robot, whose mesh files are each decimated to about ``max_faces``."""
        description = RobotDescription({_WORLD_LINK: ()}, ())
        for part in self.robot:
            parent = part.parent or _WORLD_LINK
            description = description.attach(part.load_description(), parent, part.xyz + part.rpy, part.prefix)
        return Robot(description, self.draw, max_faces, self.colours)


def parse_mapping(content: dict[str, Any], file: Path) -> Mapping:
    """Validate ``content``, the parsed YAML of ``file``, and resolve its paths relative to the file's directory."""
    if "robotwin" in content:
        from ioi_lightning.recordings.robotwin_mapping import build_robotwin_mapping

        content = dict(content)
        directories = [file.parent / Path(str(path)).expanduser() for path in _ensure_sequence(content.pop("robotwin"))]
        distance = content.pop("distance", None)
        content = build_robotwin_mapping(directories, distance) | content
    mapping = Mapping.parse(content, file)
    parts = [part.replace(urdf=str(find_urdf(part.urdf, file.parent))) for part in mapping.robot]
    return mapping.replace(robot=parts)


def load_mapping(name: str) -> Mapping:
    """Load a bundled mapping by name, a mapping file, or a RoboTwin embodiment's directory or config.yml."""
    return parse_mapping(*_read_mapping_file(name))


def load_actions(name: str | None, joint_names: Sequence[str]) -> tuple[Action, ...]:
    """Load the actions of the mapping ``name`` for use from a known state, so robot, start and leads are optional.

    If ``name`` is None, each signal has the name of one of ``joint_names``, and is in radians or metres.
    """
    if name is None:
        return (Action(joints=tuple(joint_names), units="radians"),)
    content, file = _read_mapping_file(name)
    actions = content.get("actions")
    if isinstance(actions, list):
        defaults = {"start": (), "leads": 1}
        content["actions"] = [defaults | action if isinstance(action, dict) else action for action in actions]
    if "robotwin" not in content:
        content.setdefault("robot", [])
    return parse_mapping(content, file).actions


def _read_mapping_file(name: str) -> tuple[dict[str, Any], Path]:
    bundled_names = sorted(file.stem for file in BUNDLED_MAPPINGS_DIRECTORY.glob("*.yaml"))
    path = BUNDLED_MAPPINGS_DIRECTORY / f"{name}.yaml" if name in bundled_names else Path(name).expanduser()
    if not path.exists() and not path.suffix and len(path.parts) == 1:
        raise make_unknown_name_error("mapping", name, bundled_names)
    file = path / "config.yml" if path.is_dir() else path
    content = read_yaml(file)
    if "arm_joints_name" in content:  # The file is a RoboTwin embodiment config.
        content = {"robotwin": "."}
    return content, file
