"""Time an implementation and its baseline in alternation."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple


class BenchmarkResult(NamedTuple):
    """The times of one benchmark at one problem size."""

    key: str
    """The name of the benchmark."""
    size: str
    """A description of the problem size."""
    seconds: float
    baseline_seconds: float
    note: str = ""

    @property
    def speedup(self) -> float:
        """The baseline's time divided by ours."""
        return self.baseline_seconds / self.seconds


def measure_median_seconds(
    repeat_count: int, runners: Mapping[str, Callable[[], object]], warm_up: bool = True
) -> dict[str, float]:
    """Return the median time of each runner. Calls are interleaved, so that changes in load affect all equally."""
    if warm_up:
        for runner in runners.values():
            runner()
    durations: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(repeat_count):
        for name, runner in runners.items():
            start = time.perf_counter()
            runner()
            durations[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in durations.items()}


def require_matching_outputs(condition: object, description: str) -> None:
    """Raise ``AssertionError`` with ``description`` unless ``condition`` is true."""
    if not condition:
        raise AssertionError(f"The outputs differ, so the times are not comparable: {description}")
