"""``ioi check``: runs the contract checks on a scheme and its controls, or on a single control."""

from argparse import ArgumentParser, Namespace

from ablations.console import console
from experiments.config import parse_assignments, unflatten_config
from ioi_lightning.errors import InputError


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi check``."""
    add_flag = parser.add_argument
    add_flag("scheme", metavar="FILE.py", help="file of a scheme or a control, or the name of a bundled scheme")
    add_flag(
        "--set",
        action="extend",
        nargs="+",
        default=[],
        metavar="KEY=VALUE",
        help="set an option of the scheme, such as conditioner.controls=depth",
    )


def run_command(arguments: Namespace) -> int:
    """Print the result of each check. Return 1 if any failed."""
    from ioi_lightning.contract import CHECKS, ContractError, load_scheme_to_check

    options = unflatten_config(parse_assignments(arguments.set), "--set")
    if unsupported_keys := options.keys() - {"conditioner"}:
        raise InputError(f"--set {min(unsupported_keys)}: ioi check accepts only conditioner.* options. Omit it.")
    scheme = load_scheme_to_check(arguments.scheme, options.get("conditioner", {}))
    exit_status = 0
    for check in CHECKS:
        description = check.__name__.removeprefix("check_").replace("_", " ")
        try:
            check(scheme)
        except ContractError as error:
            console.print(f"FAILED  {description}: {error}")
            exit_status = 1
        else:
            console.print(f"ok      {description}")
    return exit_status
