"""``ioi evaluate-policy``: compares the success rates of policies in world models and in the simulator."""

import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import fields

from ablations.cli._flag_types import parse_names, parse_non_negative_int, parse_positive_int
from ablations.cli._model_flags import CHECKPOINT_HELP, add_model_flags, load_model
from ablations.console import console, error_console, print_result_table, show_progress


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi evaluate-policy``."""
    add_flag = parser.add_argument
    add_flag("checkpoints", nargs="+", metavar="CHECKPOINT", help=CHECKPOINT_HELP)
    add_flag("--out", metavar="DIR", help="output directory (default: runs/policy, or runs/policy-N if that is in use)")
    add_flag(
        "--policies",
        type=parse_names,
        default="novice,learner,adept,sighted",
        metavar="a,b.py",
        help="bundled policies, or Python files that define 'policy' (default: %(default)s)",
    )
    add_flag(
        "--tasks",
        type=parse_names,
        default=[],
        metavar="a,b",
        help="simulator tasks (default: the model's data.sim.tasks, or five tasks if that is empty)",
    )
    add_flag(
        "--rollouts",
        type=parse_positive_int,
        default=50,
        metavar="N",
        help="number of episodes per task and policy (default: %(default)s)",
    )
    add_flag(
        "--first-start",
        type=parse_non_negative_int,
        default=0,
        metavar="SEED",
        help="seed of the first initial state (default: %(default)s)",
    )
    add_flag("--judge", metavar="FILE.py", help="custom success classifier: a file that defines judge(videos, task)")
    add_flag(
        "--demonstrations",
        type=parse_positive_int,
        default=100,
        metavar="N",
        help="number of demonstrations per task for training the bundled policies and judge (default: %(default)s)",
    )
    add_flag("--blind", action="store_true", help="also write shuffled, anonymized clips and a sheet for human raters")
    add_flag("--lerobot", metavar="DIR", help="also write the generated episodes as a LeRobot dataset")
    add_model_flags(parser)


def run_command(arguments: Namespace) -> None:
    """Run the evaluation and print its tables."""
    from experiments.policies.blind_clips import BLIND_DIRECTORY
    from experiments.policies.evaluation import Protocol, evaluate_policies

    protocol = Protocol(**{field.name: getattr(arguments, field.name) for field in fields(Protocol)})
    models = [load_model(checkpoint, arguments) for checkpoint in arguments.checkpoints]
    with show_progress():
        report = evaluate_policies(models, protocol, arguments.out, arguments.lerobot)
    for table in report.sections[0].tables:
        print_result_table(table)
    if arguments.lerobot:
        console.print(f"Wrote the LeRobot dataset {arguments.lerobot}.")
    console.print(f"\nWrote {report.directory / 'report.html'}.")
    if arguments.blind:
        error_console.print(
            f"Give each rater a copy of {report.directory / BLIND_DIRECTORY} only. Then run: "
            f"ioi ratings {shlex.quote(str(report.directory))} SHEET..."
        )
