"""Writes format_2.tar.xz. Run it in the empty directory /tmp/v2, with a clone of release 0.3.0 on PYTHONPATH."""

import contextlib
import json
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np

os.environ["IOI_CACHE"] = str(Path("cache").absolute())

from experiments.planner import Planner
from ioi_lightning.assembly import schemes
from tests.takes import write_preset, write_takes

import ablations.execution.dispatch
from ablations.cli import main
from experiments.config import load_preset
from ioi_lightning import WorldModel
from ioi_lightning.controls import finding
from ioi_lightning.env.loading import open_model
from ioi_lightning.predictor import predict
from tests.helpers import InProcess
from tests.tiny_wan import save_tiny_wan

PLUGIN = """
from torch import nn

from ioi_lightning.conditioner import Conditioner, zero_linear


class Shift(Conditioner):
    requires = ("joints",)

    def __init__(self, spec):
        super().__init__(spec)
        self.encoder = nn.Sequential(nn.Linear(spec.stride * spec.joints, 4), zero_linear(4, spec.width))

    def encode(self, controls):
        return self.encoder(self.spec.by_latent_frame(controls.joints).flatten(2))

    def enter(self, stream, code):
        return stream._replace(tokens=stream.tokens + code[:, :, None])
"""
DATA = ["--preset", "tiny.yaml", "--data", "data"]
STUDY = ["smoke", *DATA, "--set", "conditioner.size=4"]
ARMS = "none,additive,concat,cross_attention,adaln,mkai,perspective,channels,side_joints,shift.py"
WAN = ["--backbone.pretrained", "wan", "--data.size", "32", "--model.lora_rank", "2", "--model.ema_decay", "0.5"]
SIMULATED = ["--preset", "tiny.yaml", "--data.sim.episodes", "6", "--data.memory", "1"]


def run_interrupted(arguments):
    """Run a command whose training fails after its first checkpoint."""
    training_step = WorldModel.training_step

    def fail_at_step_3(self, *args):
        if self.global_step == 3:
            raise InterruptedError
        return training_step(self, *args)

    WorldModel.training_step = fail_at_step_3
    try:
        with contextlib.suppress(InterruptedError):
            main(arguments)
    finally:
        WorldModel.training_step = training_step


def save_prediction(name, model):
    history = np.random.default_rng(0).integers(256, size=(1, *model.data.size, 3), dtype=np.uint8)
    robot = model.rig.embodiment.robot
    rest = robot.rest[robot.columns(model.rig.embodiment.joint_names)]
    joints = rest + np.linspace(0, 0.02, model.data.clip_length)[:, None]
    np.savez(f"{name}.npz", history=history, joints=joints, future=predict(model, history, joints))


def compute_weights_id(scheme, control=None):
    changes = {"data.path": "data", "scheme": scheme} | ({"conditioner.controls": control} if control else {})
    return Planner()(load_preset("tiny.yaml").changed(changes)).weights_id


def exclude_volatile_files(member):
    return None if "tfevents" in member.name or member.name.endswith((".lock", ".pdf", ".svg", ".html")) else member


ablations.execution.dispatch.LocalPool = InProcess
write_takes(Path("data"), range(8))
with Path("data/ioi.yaml").open("a") as file:
    pose = [[1, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 2]]
    file.write(f"calibration: {{camera: {{intrinsics: [16, 16, 8, 8], camera_from_world: {pose}}}}}\n")
write_preset(Path())
Path("shift.py").write_text(PLUGIN)
save_tiny_wan(Path("wan"), "2.1", text_encoder=False)

assert not main(["ablate", *STUDY, "--arms", ARMS, "--out", "study"])
shutil.copytree("study", "stopped_study", ignore=shutil.ignore_patterns("*-seed0-*", "studies", "figures"))
run_interrupted(["ablate", *STUDY, "--arms", "adaln,mkai", "--out", "stopped_study"])
assert not main(["search", *STUDY, "--arms", "adaln", "--trials", "2", "--out", "search"])
assert not main(["fit", *DATA, *WAN, "--out", "adapted"])
run_interrupted(["fit", *DATA, *WAN, "--out", "stopped"])
assert not main(["fit", *SIMULATED, "--scheme", "mkai_anchored", "--out", "simulated"])
for name in ("adapted", "simulated", "demo"):
    save_prediction(name, open_model(name, device="cpu"))

ids = {scheme: compute_weights_id(scheme) for scheme in schemes.bundled()}
for control in finding.bundled():
    scheme = "adaln" if finding.find_control(control).kind == "vectors" else "channels"
    ids[f"{scheme} {control}"] = compute_weights_id(scheme, control)
Path("weights_ids.json").write_text(json.dumps(ids))

with tarfile.open("format_2.tar.xz", "w:xz") as archive:
    for path in sorted(Path().iterdir()):
        if path.name not in ("cache", "format_2.tar.xz"):
            archive.add(path, filter=exclude_volatile_files)
