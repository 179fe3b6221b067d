"""The ``ioi`` command.

Each subcommand is a module with ``add_flags(parser)`` and ``run_command(arguments)``, which may return an exit status.
Only the selected module is imported, which keeps startup fast.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ioi_lightning import __version__
from ioi_lightning.errors import InputError
from ioi_lightning.runtime.parallel import OPENMP_SPIN_ENVIRONMENT

_SINGLE_RUN_COMMANDS = {
    "fit": "train one model",
    "validate": "evaluate one trained model on the validation clips",
    "test": "evaluate one trained model on the test clips",
    "predict": "write one trained model's predictions for the test clips",
}
_COMMANDS = {
    "ablate": "train and evaluate the arms of one or more studies",
    "search": "tune each arm's hyperparameters with Optuna, on validation clips",
    "report": "rebuild tables and figures from finished runs",
    "check": "run the contract checks on a scheme and its controls",
    **_SINGLE_RUN_COMMANDS,
    "pretrain": "train a small backbone and its autoencoder, without actions",
    "inspect": "summarize datasets, draft a mapping, and render a contact sheet",
    "calibrate": "estimate cameras, joint offsets and latency from a dataset's video",
    "render": "render a robot's front, side and top views",
    "score": "compute metrics for two videos, or for two directories of videos",
    "rollout": "run a trained model autoregressively, and plot its error over time",
    "evaluate-policy": "compare policy success rates in trained models and in the simulator",
    "ratings": "add human ratings to a policy evaluation's report",
    "play": "teleoperate a trained model from a web page",
    "cache": "show or clear the cache",
}
_RESUMABLE_COMMANDS = ("ablate", "search", "fit", "pretrain", "evaluate-policy")


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``ioi`` with ``argv``, which defaults to ``sys.argv[1:]``.

    Returns:
        The exit status: 0 on success, 1 if a run failed, 2 for invalid input, and 130 after an interrupt.
    """
    argv = list(sys.argv[1:] if argv is None else argv)
    os.environ.update(OPENMP_SPIN_ENVIRONMENT | os.environ)  # OpenMP reads these when torch is imported.
    command = _parse_command(argv)
    try:
        return _dispatch_command(command, argv[1:])
    except (InputError, OSError, FloatingPointError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        hint = " Repeat the command to resume." if command in _RESUMABLE_COMMANDS else ""
        print(f"Interrupted.{hint}", file=sys.stderr)
        return 130


def _parse_command(argv: list[str]) -> str:
    parser = argparse.ArgumentParser("ioi", description="Compare ways to condition a robot world model on actions.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command, description in _COMMANDS.items():
        subparsers.add_parser(command, help=description)
    return parser.parse_args(argv[:1]).command


def _dispatch_command(command: str, argv: list[str]) -> int:
    if command in _SINGLE_RUN_COMMANDS:
        import_module(f"{__name__}.single_run").run_command(command, argv)
        return 0
    module = import_module(f"{__name__}.{command.replace('-', '_')}")
    parser = argparse.ArgumentParser(f"ioi {command}", description=_COMMANDS[command])
    module.add_flags(parser)
    return module.run_command(parser.parse_args(argv)) or 0
