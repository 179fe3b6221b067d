"""``ioi rollout``: runs a trained model autoregressively, starting from episodes or from an image."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from ablations.cli._flag_types import parse_floats, parse_non_negative_int, parse_positive_int
from ablations.cli._model_flags import CHECKPOINT_HELP, add_model_flags, load_model
from ablations.console import console, print_result_table, show_progress
from experiments.rollouts.request import RolloutRequest
from ioi_lightning.errors import format_list


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi rollout``."""
    add_flag = parser.add_argument
    add_flag("checkpoint", metavar="CHECKPOINT", help=CHECKPOINT_HELP)
    add_flag(
        "--out", metavar="DIR", help="output directory (default: runs/rollout, or runs/rollout-N if that is in use)"
    )
    add_flag("--episode", metavar="ID", help="id or index of the episode (default: the first of the split)")
    add_flag(
        "--episodes", type=parse_positive_int, metavar="N", help="number of episodes, over which errors are averaged"
    )
    add_flag(
        "--split",
        choices=["test", "validation", "train"],
        help="split from which episodes are selected (default: test, or train with --lerobot)",
    )
    add_flag(
        "--data",
        action="append",
        default=[],
        metavar="PATH",
        help="read episodes from this recording instead of the model's data; may be repeated",
    )
    add_flag("--camera", metavar="NAME", help="camera of --data (default: the camera that the model was trained on)")
    add_flag(
        "--start",
        type=parse_non_negative_int,
        default=0,
        metavar="FRAME",
        help="number of frames to skip at the start of the episode (default: %(default)s)",
    )
    add_flag("--image", metavar="FILE", help="initial frame to use instead of an episode; needs --state and --actions")
    add_flag(
        "--state",
        type=parse_floats,
        default=[],
        metavar="a,b",
        help="joint values in --image, in radians and metres; write --state=-0.1,... if the first is negative",
    )
    add_flag("--instruction", default="", metavar="TEXT", help="task instruction for --image")
    add_flag(
        "--actions",
        metavar="FILE",
        help="CSV or NPZ file with one action per new frame (default: the episode's actions)",
    )
    add_flag("--mapping", metavar="FILE", help="mapping for --actions or --data, for other units, deltas or poses")
    add_flag(
        "--frames",
        type=parse_positive_int,
        metavar="N",
        help="maximum number of frames to generate; simulated episodes are extended to this length",
    )
    add_flag("--fps", type=float, help="frame rate of the videos and the dataset (default: that of the model's data)")
    add_flag("--lerobot", metavar="DIR", help="also write the generated episodes as a LeRobot dataset")
    add_model_flags(parser)


def run_command(arguments: Namespace) -> None:
    """Generate the rollouts, and print their errors if they were scored."""
    request = RolloutRequest(**{field.name: getattr(arguments, field.name) for field in fields(RolloutRequest)})
    model = load_model(arguments.checkpoint, arguments)
    from experiments.rollouts.runner import run_rollouts

    with show_progress():
        result = run_rollouts(model, request, arguments.out, arguments.lerobot)
    if result.error_table:
        print_result_table(result.error_table)
    if arguments.lerobot:
        console.print(f"Wrote the LeRobot dataset {arguments.lerobot}.")
    console.print(f"Wrote {format_list(result.filenames, 3)} in {result.directory}.")
