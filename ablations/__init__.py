"""Studies and searches over many runs, and their reports."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ablations.report.dataframes import load_differences, load_results, load_scores

__all__ = ["load_differences", "load_results", "load_scores"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the ioi command starts without pandas.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("ablations.report.dataframes"), name)
