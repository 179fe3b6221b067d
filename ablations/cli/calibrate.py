"""``ioi calibrate``: estimates camera parameters, joint offsets and latency from a recording's video."""

import time
from argparse import ArgumentParser, Namespace
from functools import partial

from ablations.cli._flag_types import parse_floats, parse_names
from ablations.console import ProgressBars, console, error_console
from ioi_lightning.runtime import progress

_LOG_INTERVAL_SECONDS = 10


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi calibrate``."""
    add_flag = parser.add_argument
    add_flag("data", nargs="+", metavar="DATA", help="directories, files or hub ids of recordings of one robot")
    add_flag(
        "--test-data",
        action="append",
        default=[],
        metavar="PATH",
        help="a recording for which only camera poses are estimated, and no robot parameters",
    )
    add_flag(
        "--out",
        required=True,
        metavar="NEW.yaml",
        help="output mapping; a .png and an .mp4 with the robot's outline are written beside it",
    )
    add_flag("--mapping", metavar="FILE", help="initial mapping, whose joint signs and offsets may be wrong")
    add_flag(
        "--camera",
        type=parse_names,
        action="extend",
        default=[],
        metavar="a,b",
        help="cameras to calibrate (default: those in the mapping, or else all)",
    )
    add_flag(
        "--keep",
        type=parse_names,
        action="extend",
        default=[],
        metavar="a,b*",
        help="known parameters to hold fixed: joints, lag, bases, or glob patterns of joint names",
    )
    add_flag(
        "--intrinsics",
        type=parse_floats,
        metavar="fx,fy,cx,cy",
        help="known camera intrinsics, in pixels at the recorded resolution",
    )
    add_flag(
        "--keypoints",
        metavar="FILE.csv",
        help="pixel positions of the end effector's tip, in the columns episode,frame,x,y, to start the search from",
    )
    add_flag("--reader", metavar="FILE.py", help="custom reader for the recordings' format")


class _ProgressLog:
    """Prints progress as lines, for a log file: the start of each stage, and then at most one line per interval."""

    def __init__(self) -> None:
        self._start_time = time.monotonic()
        self._last_time = self._start_time
        self._last_label = ""

    def __call__(self, label: str, completed: int, total: int) -> None:
        now = time.monotonic()
        if total and (label != self._last_label or now - self._last_time >= _LOG_INTERVAL_SECONDS):
            error_console.print(f"[{now - self._start_time:4.0f} s] {label}: {completed} of {total}")
            self._last_time = now
            self._last_label = label


def run_command(arguments: Namespace) -> None:
    """Run the calibration and print its summary."""
    from ioi_lightning.calibration.calibrate import calibrate

    bars = ProgressBars()
    listener = partial(bars.update_bar, "calibrate") if error_console.is_terminal else _ProgressLog()
    with bars, progress.capture_progress(listener):
        result = calibrate(
            arguments.data,
            arguments.out,
            mapping=arguments.mapping,
            cameras=arguments.camera,
            keep=arguments.keep,
            intrinsics=arguments.intrinsics,
            reader=arguments.reader,
            test_data=arguments.test_data,
            keypoints=arguments.keypoints,
        )
    for line in result.summary:
        console.print(line)
    mapping_path, image_path, video_path = result.files
    console.print(f"Wrote {mapping_path}. Check that the outline matches the robot in {image_path} and {video_path}.")
