"""``ioi ablate``: trains and evaluates the arms of one or more studies."""

from argparse import ArgumentParser, Namespace

from ablations.cli._flag_types import parse_positive_int, parse_positive_integers
from ablations.cli._study_flags import add_study_flags, build_study_overrides, parse_slurm_options, report_failures
from ablations.grid import ablate
from ioi_lightning.errors import InputError


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi ablate``."""
    add_flag = parser.add_argument
    add_flag(
        "studies",
        nargs="+",
        metavar="STUDY",
        help="a YAML file, or a bundled study such as smoke, table5, table6 or physics",
    )
    add_study_flags(parser, "runs/ablate")
    add_flag(
        "--budgets",
        type=parse_positive_integers,
        default=[],
        metavar="160,640",
        help="numbers of training steps at which each arm and seed is annealed and scored (default: the study's)",
    )
    add_flag("--tuned", metavar="DIR", help="apply each arm's best hyperparameters from this output of ioi search")
    add_flag(
        "--dry-run",
        action="store_true",
        help="list the runs with their status and their estimated memory, time and disk usage, without training",
    )
    add_flag("--gpu-memory", type=parse_positive_int, metavar="GB", help="with --dry-run: GPU memory to plan for")
    add_flag(
        "--time-steps",
        type=parse_positive_int,
        nargs="?",
        const=5,
        metavar="N",
        help="with --dry-run: measure N training steps of each arm on this machine (%(const)s if N is omitted)",
    )


def run_command(arguments: Namespace) -> int:
    """Run the studies, or only list their runs. Return 1 if a run failed."""
    if not arguments.dry_run and (arguments.gpu_memory or arguments.time_steps):
        raise InputError("--gpu-memory and --time-steps require --dry-run. Add it, or omit them.")
    overrides = build_study_overrides(arguments, tuned=arguments.tuned or None, budgets=arguments.budgets)
    if arguments.dry_run:
        from ablations.dry_run import print_dry_run

        gpu_bytes = arguments.gpu_memory * 1e9 if arguments.gpu_memory else None
        print_dry_run(arguments.studies, arguments.out, overrides, gpu_bytes, arguments.time_steps or 0)
        return 0
    slurm_options = parse_slurm_options(arguments.slurm)
    return report_failures(ablate(arguments.studies, arguments.out, overrides, arguments.workers, slurm_options))
