"""``ioi search``: tunes the hyperparameters of each arm of a study."""

from argparse import ArgumentParser, Namespace

from ablations.cli._flag_types import parse_positive_int
from ablations.cli._study_flags import add_study_flags, build_study_overrides, parse_slurm_options, report_failures
from ablations.search import search


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi search``."""
    add_flag = parser.add_argument
    add_flag("study", metavar="STUDY", help="a YAML file, or the name of a bundled study")
    add_study_flags(parser, "runs/search")
    add_flag("--trials", type=parse_positive_int, metavar="N", help="number of trials per arm, including finished ones")
    add_flag("--storage", metavar="URL", help="Optuna database URL (default: a journal file in the output directory)")


def run_command(arguments: Namespace) -> int:
    """Run the search. Return 1 if a trial failed."""
    failed_directories = search(
        arguments.study,
        arguments.out,
        build_study_overrides(arguments),
        arguments.trials,
        arguments.workers,
        arguments.storage,
        parse_slurm_options(arguments.slurm),
    )
    return report_failures(failed_directories)
