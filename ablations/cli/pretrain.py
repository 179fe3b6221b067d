"""``ioi pretrain``: trains a small backbone and its autoencoder, without actions."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ablations.cli._data_flags import add_data_flags, build_data_overrides
from ablations.console import console, show_progress
from experiments.config import load_preset, parse_assignments


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi pretrain``."""
    add_flag = parser.add_argument
    add_flag("--out", required=True, metavar="DIR", help="new output directory, to be passed as --backbone later")
    add_flag("--preset", default="cpu", metavar="NAME", help="bundled preset or config file (default: %(default)s)")
    add_data_flags(parser)
    add_flag("--set", action="extend", nargs="+", default=[], metavar="KEY=VALUE", help="override a setting")


def run_command(arguments: Namespace) -> None:
    """Train the backbone and write it to ``--out``."""
    preset = load_preset(arguments.preset)
    config = preset.apply_overrides(build_data_overrides(arguments) | parse_assignments(arguments.set))
    from experiments.runs.preparation import pretrain_backbone

    with show_progress():
        pretrain_backbone(config, Path(arguments.out).expanduser())
    console.print(f"Wrote the backbone to {arguments.out}.")
