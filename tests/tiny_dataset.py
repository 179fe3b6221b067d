"""Tiny recordings of a robot arm with one joint, and a preset that trains on them in a second."""

import numpy as np

from ioi_lightning.media.video import write_mp4

URDF = """<robot name="r"><link name="base"/>
<link name="arm"><visual><origin xyz="0.3 0 0"/><geometry><box size="0.6 0.1 0.1"/></geometry></visual></link>
<joint name="turn" type="continuous"><parent link="base"/><child link="arm"/><axis xyz="0 1 0"/></joint></robot>"""

PRESET = """
extends: smoke
data: {size: 16, future: 4, clip_stride: 4, render: {max_faces: 100}}
backbone: {small: {layers: 1, head_size: 8, ffn_width: 16, codec_channels: 4, codec_pixels: 4, steps: 3}}
metrics: {test: [psnr], validation: [psnr]}
trainer: {precision: 32-true, accelerator: cpu, max_steps: 4, val_check_interval: 2, checkpoint_every: 2}
"""


def generate_angles(number):
    return np.random.default_rng([number, 0]).normal(0, 0.2, 13).cumsum()


def write_episodes(directory, numbers, degrees=False, name="take{}"):
    """Write one episode for each of ``numbers``. The number seeds its video and its joint angles."""
    directory.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        blocks = np.random.default_rng([number, 1]).integers(256, size=(13, 2, 2, 3), dtype=np.uint8)
        stem = name.format(number)
        write_mp4(directory / f"{stem}.mp4", blocks.repeat(8, 1).repeat(8, 2), 10)
        values = np.degrees(generate_angles(number)) if degrees else generate_angles(number)
        np.savetxt(directory / f"{stem}.csv", values, header="turn", comments="")
    (directory / "arm.urdf").write_text(URDF)
    units = "degrees" if degrees else "radians"
    (directory / "ioi.yaml").write_text(f"robot: arm.urdf\nactions: [{{joints: turn, units: {units}}}]\n")
    return directory


def write_preset(directory):
    (directory / "tiny.yaml").write_text(PRESET)
    return directory / "tiny.yaml"


TINY = ("--preset", "tiny.yaml", "--data", "data")
FIT = ("fit", *TINY, "--scheme", "adaln", "--out", "run")
ABLATE = ("ablate", "smoke", *TINY, "--arms", "none,adaln", "--out", "out")
SEARCH = ("search", "smoke", *TINY, "--arms", "adaln", "--trials", 2, "--out", "search")
