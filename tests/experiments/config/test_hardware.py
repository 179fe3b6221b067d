"""The errors on a machine that lacks the GPU or the compiler that a config requires."""

import pytest
import torch

from experiments.config import hardware, load_preset
from experiments.runs.run import Run
from ioi_lightning import InputError
from tests.helpers import make_smoke_plan


@pytest.mark.parametrize("preset", ["gpu", "paper"])
@pytest.mark.parametrize(
    ("cuda_version", "environment", "message"),
    [
        (None, {}, "built without CUDA"),
        ("13.0", {}, r"driver cannot run CUDA 13.0.*found version 12020"),
        ("13.0", {"SLURM_JOB_ID": "7"}, "Slurm allocated no GPU to job 7.*gpus_per_node"),
        ("13.0", {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES hides"),
    ],
)
def test_gpu_preset_reports_why_no_gpu_is_available(preset, cuda_version, environment, message, monkeypatch):
    def raise_driver_error():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update it.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raise_driver_error)
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setattr("os.environ", environment)
    with pytest.raises(InputError, match=message):
        hardware.resolve_device(load_preset(preset).trainer)


def test_compile_without_a_compiler_is_rejected(tmp_path, monkeypatch):
    plan = make_smoke_plan(changes={"model.compile": True})
    monkeypatch.setattr("os.environ", {"PATH": str(tmp_path)})
    with pytest.raises(InputError, match="model.compile=false"):
        Run(plan, tmp_path)
