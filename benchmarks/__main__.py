"""Run groups of benchmarks, and print their times and speedups."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ablations.execution.local import WORKER_ENVIRONMENT
from benchmarks.timing import BenchmarkResult

CPU_GROUPS = ("render", "model", "metrics", "ik")
_SCRIPT = "import json, benchmarks.{} as group\nfor result in group.run({}): print(json.dumps(result), flush=True)"


def run_group(group: str, include_compiled: bool) -> Iterator[BenchmarkResult]:
    """Run ``benchmarks.<group>`` with an empty cache, and yield its results.

    Each group runs in a subprocess, because OSMesa and torch load conflicting copies of LLVM.
    """
    with tempfile.TemporaryDirectory() as cache_directory:
        paths = {"IOI_CACHE": cache_directory, "PYTHONPATH": str(Path(__file__).parents[1])}
        environment = WORKER_ENVIRONMENT | dict(os.environ) | paths
        command = [sys.executable, "-c", _SCRIPT.format(group, include_compiled)]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
            yield from (BenchmarkResult(*json.loads(line)) for line in process.stdout or ())
    if process.returncode:
        sys.exit(f"The benchmark '{group}' failed.")


def _format_result(result: BenchmarkResult) -> str:
    times = f"{1000 * result.seconds:>10.2f} ms{1000 * result.baseline_seconds:>11.2f} ms"
    return f"{result.key:<48}{result.size:<28}{times}{result.speedup:>8.2f}x  {result.note}"


def main() -> None:
    """Print each result as it arrives, and then the minimum speedup of each benchmark over its problem sizes."""
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time ioi-lightning against other libraries.")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--only", nargs="+", choices=(*CPU_GROUPS, "gpu"), default=CPU_GROUPS, help="the groups to run")
    parser.add_argument("--no-compile", action="store_true", help="skip the torch.compile rows, which take minutes")
    arguments = parser.parse_args()

    results = []
    for group in arguments.only:
        for result in run_group(group, not arguments.no_compile):
            results.append(result)
            print(_format_result(result), file=sys.stderr if arguments.json else sys.stdout, flush=True)

    min_speedups: dict[str, float] = {}
    for result in results:
        speedup = round(result.speedup, 2)
        min_speedups[result.key] = min(speedup, min_speedups.get(result.key, speedup))
    if arguments.json:
        print(json.dumps(min_speedups | {"rows": [result._asdict() for result in results]}, indent=2))
    else:
        print("\nMinimum speedup of each benchmark:")
        for key, speedup in min_speedups.items():
            print(f"{key:<48}{speedup:>8.2f}x")


if __name__ == "__main__":
    main()
