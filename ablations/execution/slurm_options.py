"""Validate sbatch options, which have submitit's names, and adapt them to single-device jobs."""

import math
import re
import shutil
from typing import Any

from experiments.config import TrainerSettings
from ioi_lightning.errors import InputError, make_unknown_name_error

SlurmOptions = dict[str, Any]

OPTION_NAMES = (
    *("account", "comment", "constraint", "cpus_per_gpu", "cpus_per_task", "dependency", "exclude", "exclusive"),
    *("gpus_per_node", "gpus_per_task", "gres", "job_name", "mail_type", "mail_user", "mem", "mem_per_cpu"),
    *("mem_per_gpu", "nodelist", "num_gpus", "partition", "qos", "signal_delay_s", "stderr_to_stdout", "time"),
    *("use_srun", "wckey"),
)
"""The scalar parameters of submitit's ``SlurmExecutor`` that ``SlurmPool`` does not set itself."""

_DEFAULT_OPTIONS = {"job_name": "ioi", "time": 24 * 60}
_TIME_PATTERN = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})")
_GPU_COUNT_PATTERNS = {
    "gpus_per_node": r"(?:^|:)(\d+)$",
    "num_gpus": r"^(\d+)$",
    "gres": r"(?:^|,)gpu(?::[^:,]+)?:(\d+)(?=,|$)",
}


def resolve_options(options: SlurmOptions, trainer: TrainerSettings) -> SlurmOptions:
    """Validate ``options`` for runs with the settings ``trainer``, and return them with the defaults added."""
    for name in options:
        if name not in OPTION_NAMES:
            raise make_unknown_name_error("option", name, OPTION_NAMES, "--slurm")
    options = _DEFAULT_OPTIONS | options
    # submitit does arithmetic with the time limit when a job times out, so it must be a number.
    options["time"] = parse_time_limit(options["time"])
    if "gpus_per_task" in options and trainer.devices > 1:
        raise InputError(
            "--slurm gpus_per_task hides the other tasks' GPUs, but each rank must see all GPUs of its node. "
            f"Replace it with gpus_per_node={trainer.devices}."
        )
    if trainer.accelerator == "cuda":
        _check_gpu_count(options, trainer.devices)
    if not shutil.which("sbatch"):
        raise InputError("--slurm needs the command sbatch, which is not on this machine. Run it on the login node.")
    return options


def parse_time_limit(time: object) -> int:
    """Convert a time limit in any of sbatch's formats to minutes, rounded up."""
    seconds = 0
    if match := _TIME_PATTERN.fullmatch(str(time)):
        days, clock = match.groups()
        fields = [int(field) for field in clock.split(":")]
        unit_seconds = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
        seconds = 86400 * int(days or 0) + sum(field * unit for field, unit in zip(fields, unit_seconds))
    if not seconds:
        raise InputError(
            f"--slurm time={time} is not a valid time limit. Give minutes, or a time such as 24:00:00 or 2-12."
        )
    return math.ceil(seconds / 60)


def limit_to_one_device(options: SlurmOptions) -> SlurmOptions:
    """Return ``options`` with at most one GPU, on a shared node, for preparation jobs and reference rows."""
    gpu_option = _find_gpu_option(options)
    if gpu_option is None:
        return options
    name, match = gpu_option
    gpu_count = min(1, int(match[1]))
    start, end = match.span(1)
    limited_options = options | {name: f"{match.string[:start]}{gpu_count}{match.string[end:]}"}
    limited_options.pop("exclusive", None)
    return limited_options


def _find_gpu_option(options: SlurmOptions) -> tuple[str, re.Match[str]] | None:
    """Return the name of the option that sets the GPUs per node, and a match whose group 1 is the count."""
    for name, pattern in _GPU_COUNT_PATTERNS.items():
        if match := re.search(pattern, str(options.get(name, ""))):
            return name, match
    return None


def _check_gpu_count(options: SlurmOptions, required_count: int) -> None:
    gpu_count = 0
    if gpu_option := _find_gpu_option(options):
        _, match = gpu_option
        gpu_count = int(match[1])
    elif "gpus_per_task" in options or "exclusive" in options or "gpu" in str(options.get("gres")):
        return  # These options request GPUs without a count per node.
    if gpu_count < required_count:
        raise InputError(
            f"Each run needs {required_count} GPU(s) on a node, but --slurm requests {gpu_count}. "
            f"Add gpus_per_node={required_count}."
        )
