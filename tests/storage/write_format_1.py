"""Writes format_1.tar.xz. Run it with release 0.2.0 installed, from an empty folder with a short, neutral path."""

import os
import shutil
import tarfile
from pathlib import Path

import lightning
import numpy as np

os.environ["IOI_CACHE"] = str(Path("cache").absolute())

from experiments.planner import Planner
from experiments.run import Run
from ioi_lightning.data.video import write_mp4

from ablations.cli import main
from experiments.config import load_preset
from ioi_lightning import WorldModel
from ioi_lightning.predictor import predict

URDF = """<robot name="r"><link name="base"/>
<link name="arm"><visual><origin xyz="0.3 0 0"/><geometry><box size="0.6 0.1 0.1"/></geometry></visual></link>
<joint name="turn" type="continuous"><parent link="base"/><child link="arm"/><axis xyz="0 1 0"/></joint></robot>"""
PRESET = """
extends: smoke
data: {size: 16, future: 4, clip_stride: 4, render: {max_faces: 100}, sim: {episodes: 8}}
backbone: {small: {layers: 1, head_size: 8, ffn_width: 16, codec_channels: 4, codec_pixels: 4}}
metrics: {test: [psnr, action_gain], validation: [psnr]}
trainer: {precision: 32-true}
"""


class Stop(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 6:
            raise InterruptedError


rng = np.random.default_rng(0)
for index in range(8):
    write_mp4(
        Path(f"data/take{index}.mp4"),
        rng.integers(256, size=(13, 2, 2, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2),
        10,
    )
    np.savetxt(f"data/take{index}.csv", rng.normal(0, 0.2, 13).cumsum(), header="turn", comments="")
Path("data/arm.urdf").write_text(URDF)
Path("data/ioi.yaml").write_text("robot: arm.urdf\nactions: [{joints: turn, units: radians}]\n")
Path("tiny.yaml").write_text(PRESET)

common = ["--preset", "tiny.yaml", "--data", "data"]
assert not main(
    [
        "ablate",
        "smoke",
        "--arms",
        "none,mkai",
        "--seeds",
        "0,1",
        "--out",
        "study",
        *common,
        "--set",
        "metrics.test=psnr,lpips,fvd_dinov2",
    ]
)
assert not main(["search", "smoke", "--arms", "mkai", "--trials", "2", "--out", "search", *common])
assert not main(["fit", "--preset", "tiny.yaml", "--data.path", "data", "--out", "fit"])
assert not main(["test", "--out", "fit"])
assert not main(["fit", "--preset", "tiny.yaml", "--scheme", "mkai_plus", "--out", "simulated"])
assert not main(["test", "--out", "simulated"])
Path("stopped").mkdir()
for name in ("config.yaml", "run.json"):
    shutil.copy(f"fit/{name}", "stopped")
try:
    Run(Planner()(load_preset("fit/config.yaml")), Path("stopped"), [Stop()]).fit()
except InterruptedError:
    print("Stopped after a checkpoint.")

for name in ("fit", "simulated"):
    model = WorldModel.from_export(f"{name}/model")
    history = rng.integers(256, size=(1, 16, 16, 3), dtype=np.uint8)
    joints = model.rig.joint_mean * np.linspace(1, 0.9, 5)[:, None]
    np.savez(f"{name}.npz", history=history, joints=joints, future=predict(model, history, joints))


def anonymous(member):
    return None if "tfevents" in member.name or member.name.endswith(".lock") else member


with tarfile.open("format_1.tar.xz", "w:xz") as archive:
    kept = ["data", "tiny.yaml", "study", "search", "fit", "fit.npz", "simulated", "simulated.npz", "stopped"]
    for name in [*kept, "cache/backbones", "cache/rigs"]:
        archive.add(name, filter=anonymous)
