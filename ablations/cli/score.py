"""``ioi score``: computes the studies' metrics for two videos, or for two directories of videos."""

import json
from argparse import ArgumentParser, Namespace

from ablations.cli._flag_types import parse_names
from ablations.console import console, error_console
from ioi_lightning.evaluation.videos import score_videos


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi score``."""
    add_flag = parser.add_argument
    add_flag(
        "reference",
        metavar="REFERENCE",
        help="ground truth: a video file, a .npy file, a directory of frames, or a directory of any of these",
    )
    add_flag("prediction", metavar="PREDICTION", help="predicted video or videos, in any of the same formats")
    add_flag("--json", action="store_true", help="print the metrics as JSON")
    add_flag(
        "--metrics",
        type=parse_names,
        default=[],
        metavar="a,b",
        help="metric names or Python files (default: psnr, ssim, lpips, and for several videos fvd_dinov2)",
    )
    add_flag(
        "--skip",
        type=int,
        default=0,
        metavar="N",
        help="exclude the first N frames of each video, such as the history (default: %(default)s)",
    )
    add_flag("--i3d-weights", metavar="FILE", help="path of i3d_torchscript.pt, for the metric fvd_i3d")


def run_command(arguments: Namespace) -> None:
    """Print the metrics, and the numbers of videos and frames."""
    scores = score_videos(
        arguments.reference, arguments.prediction, arguments.metrics, arguments.skip, arguments.i3d_weights
    )
    for note in scores.notes:
        error_console.print(f"Note: {note}")
    values = scores.values | {"videos": scores.video_count, "frames": scores.frame_count}
    if arguments.json:
        print(json.dumps(values))
    else:
        console.print("\n".join(f"{name:<11} {value:.6g}" for name, value in values.items()))
