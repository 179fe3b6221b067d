"""``ioi report``: rebuilds a study's tables and figures from its finished runs."""

from argparse import ArgumentParser, Namespace

from ablations.output_directory import OutputDirectory
from ablations.report import write_report


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi report``."""
    parser.add_argument("directory", metavar="DIR", help="output directory of ioi ablate")
    parser.add_argument("--baseline", metavar="ARM", help="reference arm with which the other arms are compared")


def run_command(arguments: Namespace) -> None:
    """Write the report."""
    write_report(OutputDirectory(arguments.directory), arguments.baseline)
