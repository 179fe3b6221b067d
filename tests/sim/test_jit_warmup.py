"""The warm-up jobs compile every kernel that the simulator calls."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import sys

from numba.core.dispatcher import Dispatcher

from ioi_lightning.config.settings import SimSettings
from ioi_lightning.render import native, shading, shadow_mapping
from ioi_lightning.robot import ik
from ioi_lightning.robot.bundled import find_urdf
from ioi_lightning.robot.robot import Robot
from ioi_lightning.sim.jit_warmup import JOBS
from ioi_lightning.sim.simulated_source import SimulatedSource


def get_compiled_signatures():
    modules = (native, shading, shadow_mapping, ik)
    kernels = [value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)]
    return {(kernel, signature) for kernel in kernels for signature in kernel.signatures}


for job in JOBS.values():
    job(Robot.from_urdf(find_urdf("panda")))
assert "torch" not in sys.modules
expected = get_compiled_signatures()
assert expected
for textured in (True, False):
    SimulatedSource(SimSettings(textured=textured), (16, 16), 1500).read_episode(0)
assert get_compiled_signatures() == expected
"""


def test_simulation_compiles_nothing_after_the_warmup_jobs():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
