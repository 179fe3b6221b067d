"""``ioi ratings``: adds human ratings of the blind clips to a policy evaluation's report."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ablations.console import console, print_result_table
from experiments.policies.ratings import add_ratings


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi ratings``."""
    parser.add_argument("directory", type=Path, metavar="DIR", help="output directory of ioi evaluate-policy --blind")
    parser.add_argument("sheets", type=Path, nargs="+", metavar="SHEET", help="completed sheet.csv, one per rater")


def run_command(arguments: Namespace) -> None:
    """Rewrite the report, and print the raters' tables."""
    report = add_ratings(arguments.directory, arguments.sheets)
    for table in report.sections[-1].tables:
        print_result_table(table)
    console.print(f"\nWrote {report.directory / 'report.html'}.")
