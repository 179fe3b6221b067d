"""The flags and the exit status that ``ioi ablate`` and ``ioi search`` share."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from ablations.cli._data_flags import add_data_flags, build_data_overrides
from ablations.cli._flag_types import parse_integers, parse_names, parse_positive_int
from ablations.console import error_console
from ablations.study import StudyOverrides
from experiments.config import parse_assignments, resolve_paths


def add_study_flags(parser: ArgumentParser, default_output_directory: str) -> None:
    """Add the flags that override a study's definition and select where its runs execute."""
    add_flag = parser.add_argument
    add_flag("--out", default=default_output_directory, metavar="DIR", help="output directory (default: %(default)s)")
    add_flag(
        "--preset",
        metavar="NAME",
        help="override the study's preset: smoke, cpu, cpu-long, gpu, paper, or a config file",
    )
    add_data_flags(parser)
    add_flag(
        "--backbone",
        metavar="PATH_OR_ID",
        help="directory or hub id[@revision] of a pretrained Wan or Cosmos in diffusers' layout",
    )
    add_flag("--arms", type=parse_names, default=[], metavar="a,b", help="arms to run (default: the study's)")
    add_flag("--seeds", type=parse_integers, default=[], metavar="0,1", help="seeds to run (default: the study's)")
    add_flag("--plugin", action="append", default=[], metavar="FILE.py", help="add a custom scheme as an arm")
    add_flag(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="override a setting, such as trainer.max_steps=100",
    )
    add_flag(
        "--workers",
        type=parse_positive_int,
        metavar="N",
        help="number of concurrent runs (default: one per GPU, or one per CPU core up to 4)",
    )
    add_flag(
        "--slurm",
        action="extend",
        nargs="*",
        metavar="OPTION=VALUE",
        help="submit the runs to Slurm with these options, such as partition=gpu gpus_per_node=1",
    )


def build_study_overrides(arguments: Namespace, **options: Any) -> StudyOverrides:
    """Collect the flags of ``add_study_flags``, and further ``options`` for ``StudyOverrides.parse``."""
    overrides = build_data_overrides(arguments)
    if arguments.backbone:
        overrides |= resolve_paths({"backbone.pretrained": arguments.backbone}, Path())
    overrides |= parse_assignments(arguments.set)
    flags = {"preset": arguments.preset, "arms": arguments.arms, "seeds": arguments.seeds, "plugins": arguments.plugin}
    return replace(StudyOverrides.parse(flags | options), changes=overrides)


def parse_slurm_options(assignments: list[str] | None) -> dict[str, Any] | None:
    """Parse the values of ``--slurm``, or return None if the flag is absent. An option without a value is True."""
    if assignments is None:
        return None
    options: dict[str, Any] = {}
    for assignment in assignments:
        # Values are not parsed as YAML, which would read the time 1:30:00 as a number of seconds.
        name, _, value = assignment.partition("=")
        options[name.replace("-", "_")] = int(value) if value.isdecimal() else value or True
    return options


def report_failures(failed_directories: list[Path]) -> int:
    """Print the directories of the failed runs, and return the exit status."""
    if not failed_directories:
        return 0
    for directory in failed_directories:
        error_console.print(f"Failed: {directory}")
    error_console.print("See failed.txt in each directory for the cause. Repeat the command to retry these runs.")
    return 1
