"""A thread pool for work that releases the GIL: decoding, physics, rasterization and hashing."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

OPENMP_SPIN_ENVIRONMENT = {"GOMP_SPINCOUNT": "10000"}
"""Shortens the busy wait of idle OpenMP threads, which by default starves other processes for milliseconds."""

_THREAD_NAME_PREFIX = "ioi-worker"


def count_cores() -> int:
    """Return the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Apply ``function`` to ``items`` on all cores, and yield the results in order.

    The number of buffered results is bounded. A nested call runs on the calling thread.
    """
    thread_count = min(count_cores(), 32)
    if thread_count == 1 or threading.current_thread().name.startswith(_THREAD_NAME_PREFIX):
        yield from map(function, items)
        return
    # The renderer's pytorch3d tests run on Python 3.9, whose Executor.map has no buffersize.
    options = {"buffersize": 2 * thread_count} if sys.version_info >= (3, 14) else {}
    with ThreadPoolExecutor(thread_count, thread_name_prefix=_THREAD_NAME_PREFIX) as executor:
        yield from executor.map(function, items, **options)
