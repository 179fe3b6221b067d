"""``ioi cache``: shows the cache's disk usage, or deletes entries."""

from argparse import ArgumentParser, Namespace

from ablations.console import console, print_table
from ioi_lightning.errors import make_unknown_name_error
from ioi_lightning.storage import cache


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi cache``."""
    add_flag = parser.add_argument
    add_flag(
        "action",
        nargs="?",
        choices=["show", "clear"],
        default="show",
        help="show prints the disk usage, and clear deletes entries (default: %(default)s)",
    )
    add_flag(
        "kinds", nargs="*", metavar="KIND", help="kinds of entry to clear, such as latents (default: all but backbones)"
    )


def run_command(arguments: Namespace) -> None:
    """Clear the selected kinds of entry if requested, and print the disk usage."""
    for kind in arguments.kinds:
        if kind not in cache.KINDS:
            raise make_unknown_name_error("kind", kind, cache.KINDS)
    if arguments.action == "clear":
        kinds = arguments.kinds or [kind for kind in cache.KINDS if kind != "backbones"]
        console.print(f"Removed {cache.clear(kinds)} entries.")
        if not arguments.kinds:
            console.print(
                "Backbones were kept, because checkpoints that a custom Trainer wrote with release 0.3.0 or earlier "
                "depend on the cached copy. Export such models before you run 'ioi cache clear backbones'."
            )
    rows = [
        [kind, str(entry_count), f"{byte_count / 1e6:,.1f}"] for kind, entry_count, byte_count in cache.measure_usage()
    ]
    print_table(f"{cache.get_root()} (set IOI_CACHE to change the location)", ["kind", "entries", "MB"], rows)
