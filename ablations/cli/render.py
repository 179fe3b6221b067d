"""``ioi render``: renders a URDF's three orthographic views for a file of joint values."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path

import numpy as np
from PIL import Image

from ablations.cli._flag_types import parse_names, parse_positive_int
from ablations.console import console, error_console
from ioi_lightning.config.settings import MAX_SIDE
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.media.csv_table import CsvTable, normalize_column_name
from ioi_lightning.media.video import write_mp4
from ioi_lightning.media.visualization import encode_gif
from ioi_lightning.recordings.actions import check_joint_limits, find_signal
from ioi_lightning.recordings.formats.folder import read_signals
from ioi_lightning.render.camera import ORTHOGRAPHIC_VIEWS, build_orthographic_camera
from ioi_lightning.render.renderer import Renderer
from ioi_lightning.robot.bundled import find_urdf
from ioi_lightning.robot.embodiment import Embodiment, compute_workspace
from ioi_lightning.robot.robot import Robot
from ioi_lightning.storage.manifest import OutputManifest

_METERS_BY_UNIT_PREFIX = {"mm": 0.001, "milli": 0.001, "cm": 0.01}
_MAX_PNG_ROWS = 8
_MAX_GIF_PIXELS = 2**29
_MAX_PIXELS_PER_BATCH = 2**23


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi render``."""
    add_flag = parser.add_argument
    add_flag("--urdf", required=True, metavar="FILE", help="the robot: a URDF or MJCF file, panda or so101")
    add_flag(
        "--joints",
        required=True,
        metavar="FILE.csv",
        help="joint values, with one row per frame and joint names in the header",
    )
    add_flag("--out", required=True, metavar="FILE", help="output file, ending in .png, .gif, .mp4 or .npy")
    add_flag("--degrees", action="store_true", help="read angles as degrees instead of radians")
    add_flag(
        "--draw",
        type=parse_names,
        default=["*"],
        metavar="a,b*",
        help="names or glob patterns of the links to render (default: all)",
    )
    add_flag(
        "--size",
        type=parse_positive_int,
        default=256,
        metavar="PIXELS",
        help="width and height of each view (default: %(default)s)",
    )
    add_flag("--fps", type=parse_positive_int, default=15, help="frame rate of a .gif or .mp4 (default: %(default)s)")
    add_flag(
        "--renderer",
        choices=["native", "pytorch3d"],
        default="native",
        help="rasterizer backend (default: %(default)s)",
    )


def run_command(arguments: Namespace) -> None:
    """Render the views and write them in the format that the suffix of ``--out`` selects."""
    output_path = Path(arguments.out)
    suffix = output_path.suffix.lower()
    size = arguments.size
    if suffix not in (".png", ".gif", ".mp4", ".npy"):
        raise InputError(f"--out {output_path}: the filename must end in .png, .gif, .mp4 or .npy.")
    if size > MAX_SIDE:
        raise InputError(f"--size is {size}. It must be at most {MAX_SIDE}.")
    outputs = OutputManifest.for_file(output_path)
    outputs.check_writable(output_path.name)
    robot = Robot.from_urdf(find_urdf(arguments.urdf), arguments.draw, max_faces=20 * max(size, 75))
    renderer = Renderer(arguments.renderer)
    embodiment, joints = _read_joints(robot, Path(arguments.joints), arguments.degrees)
    if suffix == ".gif" and len(joints) * len(ORTHOGRAPHIC_VIEWS) * size**2 > _MAX_GIF_PIXELS:
        raise InputError(f"{len(joints)} frames of --size {size} are too large for a GIF. Write .mp4, or lower --size.")
    workspace = compute_workspace(embodiment, joints)
    if suffix == ".png":
        joints = joints[np.unique(np.linspace(0, len(joints) - 1, _MAX_PNG_ROWS).round().astype(int))]

    views_by_frame = _render_views(renderer, embodiment, joints, workspace, size)
    tiled_frames = (np.concatenate(list(views), 1) for views in views_by_frame)
    with outputs.atomic_write(output_path.name) as temp_path:
        if suffix == ".mp4":
            write_mp4(temp_path, tiled_frames, arguments.fps)
        elif suffix == ".gif":
            temp_path.write_bytes(encode_gif(tiled_frames, arguments.fps))
        elif suffix == ".png":
            Image.fromarray(np.concatenate(list(tiled_frames))).save(temp_path)
        else:
            _write_npy(temp_path, views_by_frame, shape=(len(joints), len(ORTHOGRAPHIC_VIEWS), size, size, 3))
    console.print(f"Wrote {output_path}: {len(joints)} frame(s) of the views {', '.join(ORTHOGRAPHIC_VIEWS)}.")


def _read_joints(robot: Robot, path: Path, use_degrees: bool) -> tuple[Embodiment, np.ndarray]:
    """Return the embodiment of the joints that have a column in ``path``, and their values (T, J) in SI units."""
    signals = read_signals(path)
    column_by_joint = {joint: column for joint in robot.joint_names if (column := find_signal(signals, joint))}
    if not column_by_joint:
        raise InputError(
            f"{path}: none of its columns ({format_list(signals)}) is a joint. The joint names are: "
            f"{format_list(robot.joint_names)}."
        )
    missing_joints = [joint for joint in robot.joint_names if joint not in column_by_joint]
    urdf_joints = {normalize_column_name(joint.name) for joint in robot.description.joints}
    for column in signals:
        name = normalize_column_name(column)
        if name not in urdf_joints and (suggestions := get_close_matches(name, missing_joints, n=1, cutoff=0.8)):
            raise InputError(f"{path}: the column '{column}' is not a joint. Did you mean '{suggestions[0]}'?")
    if missing_joints:
        error_console.print(
            f"Note: {path} has no column for {format_list(missing_joints)}, which will be rendered at rest."
        )
    joints = np.concatenate([signals[column][:, :1] for column in column_by_joint.values()], 1)
    if not np.isfinite(joints).all():
        raise InputError(f"{path} contains NaN or infinite joint values. Correct or remove those rows.")
    units = signals.units if isinstance(signals, CsvTable) else {}
    for index, (joint, column) in enumerate(column_by_joint.items()):
        is_revolute = robot.joints[joint].kind == "revolute"
        joints[:, index] *= _get_unit_scale(is_revolute, units.get(column, ""), use_degrees, path)
    try:
        check_joint_limits(robot, list(column_by_joint), joints, path)
    except InputError as error:
        raise InputError(f"{error} For degrees, add --degrees.") from None
    return Embodiment(robot, list(column_by_joint), {}), joints


def _get_unit_scale(is_revolute: bool, unit: str, use_degrees: bool, path: Path) -> float:
    """Return the factor from a column's ``unit``, which is empty if the file states none, to radians or metres."""
    if not is_revolute:
        return next((scale for prefix, scale in _METERS_BY_UNIT_PREFIX.items() if unit.startswith(prefix)), 1.0)
    if use_degrees and unit.startswith("rad"):
        raise InputError(f"{path} states that its angles are in radians. Omit --degrees, or correct the file.")
    return np.pi / 180 if use_degrees or unit.startswith(("deg", "°")) else 1.0


def _render_views(
    renderer: Renderer, embodiment: Embodiment, joints: np.ndarray, workspace: np.ndarray, size: int
) -> Iterator[np.ndarray]:
    """Yield the views (3, size, size, 3) of each row of ``joints``. Rendering in batches bounds the memory."""
    cameras = [build_orthographic_camera(view, workspace, (size, size)) for view in ORTHOGRAPHIC_VIEWS]
    batch_size = max(1, _MAX_PIXELS_PER_BATCH // (len(cameras) * size**2))
    for start in range(0, len(joints), batch_size):
        world_from_link = embodiment.forward_kinematics(joints[start : start + batch_size])
        yield from np.stack([renderer(embodiment.robot.mesh, world_from_link, camera).rgb for camera in cameras], 1)


def _write_npy(path: Path, arrays: Iterator[np.ndarray], shape: tuple[int, ...]) -> None:
    """Stream uint8 ``arrays`` to a .npy file, as the slices of an array of ``shape`` along its first axis."""
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
        file.writelines(array.tobytes() for array in arrays)
