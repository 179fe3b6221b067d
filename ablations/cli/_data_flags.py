"""The flags that select recordings and episodes, and their conversion to config overrides."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import Any

from ablations.cli._flag_types import broadcast_values, parse_names
from experiments.config import Overrides, resolve_paths


def add_data_flags(parser: ArgumentParser) -> None:
    """Add the flags that name recordings and select episodes. All but --reader may be repeated."""
    add_repeatable_flag = partial(parser.add_argument, action="append", default=[])
    add_repeatable_flag(
        "--data", metavar="PATH", help="directory, file or hub id of a recording; repeat it to concatenate several"
    )
    add_repeatable_flag("--test-data", metavar="PATH", help="a recording that is used for testing only")
    add_repeatable_flag(
        "--mapping", metavar="FILE", help="mapping of signals to robot joints; pass it once, or once per recording"
    )
    add_repeatable_flag(
        "--camera", metavar="NAME", help="camera to use, or a,b to tile two; pass it once, or once per recording"
    )
    parser.add_argument("--reader", metavar="FILE.py", help="custom reader for the recordings' format")
    add_selection_flags(parser)


def add_selection_flags(parser: ArgumentParser) -> None:
    """Add --include and --exclude, each of which takes comma-separated patterns and may be repeated."""
    add_pattern_flag = partial(parser.add_argument, type=parse_names, action="extend", default=[], metavar="ID,PATTERN")
    add_pattern_flag("--include", help="use only the episodes that match these ids or glob patterns")
    add_pattern_flag("--exclude", help="exclude the episodes that match these ids or glob patterns")


def build_data_overrides(arguments: Namespace, is_trained_run: bool = False) -> Overrides:
    """Convert the flags of ``add_data_flags`` to overrides of ``data.*``.

    Repeated mappings and cameras are assigned to each --data in order, and then to each --test-data.

    Args:
        is_trained_run: Whether the overrides apply to an existing run. Without --data, its training data then keeps its
            own mapping and cameras, and the flags apply only to --test-data.
    """
    recordings: list[dict[str, Any]] = [{"path": path} for path in (*arguments.data, *arguments.test_data)]
    applies_to_test_data_only = is_trained_run and arguments.test_data and not arguments.data
    overrides: Overrides = {"data.reader": arguments.reader}
    for key, flag, values in (("mapping", "--mapping", arguments.mapping), ("cameras", "--camera", arguments.camera)):
        if len(values) == 1 and not applies_to_test_data_only:
            overrides[f"data.{key}"] = values[0]
        elif values:
            for recording, value in zip(recordings, broadcast_values(values, len(recordings), flag)):
                recording[key] = value
    entries = [recording if len(recording) > 1 else recording["path"] for recording in recordings]
    overrides["data.path"] = entries[: len(arguments.data)]
    overrides["data.test_path"] = entries[len(arguments.data) :]
    overrides["data.include"] = arguments.include
    overrides["data.exclude"] = arguments.exclude
    overrides = {key: value for key, value in overrides.items() if value}
    if is_trained_run and arguments.data:  # The run's own patterns were written for the data that --data replaces.
        overrides = {"data.include": [], "data.exclude": []} | overrides
    return resolve_paths(overrides, Path())
