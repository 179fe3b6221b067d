"""Resolve ``trainer.accelerator`` and ``trainer.precision`` on this machine."""

import os
import shutil
import warnings

import torch

from experiments.config import TrainerSettings
from ioi_lightning.errors import InputError
from ioi_lightning.runtime.devices import has_bfloat16


def resolve_device(settings: TrainerSettings) -> str:
    """Return ``"cuda"`` or ``"cpu"``. Raise ``InputError`` if ``settings`` require a GPU and none is available."""
    if settings.accelerator == "cuda" and not torch.cuda.is_available():
        raise InputError(
            f"This run needs a GPU, but {_diagnose_missing_gpu()} To use the CPU instead, set trainer.accelerator=cpu."
        )
    return "cuda" if settings.accelerator != "cpu" and torch.cuda.is_available() else "cpu"


def uses_bfloat16(settings: TrainerSettings) -> bool:
    """Return whether ``settings`` resolve to bfloat16 mixed precision on this machine."""
    if settings.precision == "auto":
        return has_bfloat16(resolve_device(settings))
    return settings.precision == "bf16-mixed"


def get_precision(settings: TrainerSettings) -> str:
    """Return Lightning's name for the precision that ``settings`` resolve to on this machine."""
    return "bf16-mixed" if uses_bfloat16(settings) else "32-true"


def check_compiler(settings: TrainerSettings) -> None:
    """Raise ``InputError`` unless the compiler for ``torch.compile`` is installed: C for a GPU, and C++ for a CPU."""
    if resolve_device(settings) == "cuda":
        variable, compilers = "CC", ("gcc", "clang")
    else:
        variable, compilers = "CXX", ("g++", "clang++")
    if variable not in os.environ and not any(map(shutil.which, compilers)):
        raise InputError(
            f"model.compile requires {compilers[0]}, which is not on PATH. Install it, load its module, or set "
            "model.compile=false."
        )


def _diagnose_missing_gpu() -> str:
    """Return the reason why CUDA is unavailable, followed by a hint."""
    if not torch.version.cuda and not torch.version.hip:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build."
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if "SLURM_JOB_ID" in os.environ and not visible_devices:
        return f"Slurm allocated no GPU to job {os.environ['SLURM_JOB_ID']}. Request one with --slurm gpus_per_node=1."
    if visible_devices in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides all GPUs. Unset it."
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition(". ")[0].rstrip(".")
    else:
        cause = "no device"
    if "too old" in cause:
        return (
            f"the driver cannot run CUDA {torch.version.cuda}, which torch was built for ({cause}). Update the driver, "
            "or install torch for the CUDA version that nvidia-smi shows."
        )
    return f"torch detects none ({cause}). On a cluster's login node, add --slurm gpus_per_node=1."
