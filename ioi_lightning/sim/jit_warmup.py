"""Compiles the simulator's numba kernels into the disk cache in subprocesses, while the main process imports torch."""

import gc
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from ioi_lightning.robot.bundled import find_urdf
from ioi_lightning.robot.robot import Robot
from ioi_lightning.runtime.parallel import count_cores


def _compile_ik(robot: Robot) -> None:
    from ioi_lightning.robot.ik import KinematicChain

    KinematicChain(robot, "panda_link8").solve_ik(np.eye(4)[None])


def _compile_renderers(robot: Robot) -> None:
    from ioi_lightning.config.settings import SimSettings
    from ioi_lightning.sim.scene_renderer import SceneRenderer

    poses = np.tile(np.eye(4), (1, len(robot.link_names), 1, 1))
    for textured in (True, False):
        SceneRenderer(robot, [], SimSettings(textured=textured), (8, 8), np.random.default_rng(0)).render(poses)


JOBS = {"ik": _compile_ik, "renderers": _compile_renderers}


@contextmanager
def precompile_kernels() -> Iterator[None]:
    """Run each of ``JOBS`` in a subprocess during the block, and wait for them on exit.

    It does nothing on a single core, or if the model's module is already imported. Failures of the subprocesses are
    ignored, because the main process raises the same error when it calls the kernel.
    """
    if count_cores() == 1 or "ioi_lightning.models.world_model" in sys.modules:
        yield
        return
    with ExitStack() as stack:
        processes = []
        for job in JOBS:
            process = subprocess.Popen([sys.executable, "-P", "-m", __name__, job], stderr=subprocess.DEVNULL)
            processes.append(stack.enter_context(process))
        try:
            yield
        except BaseException:
            for process in processes:
                process.kill()
            raise


if __name__ == "__main__":
    gc.disable()  # Garbage collection takes a tenth of numba's compile time.
    JOBS[sys.argv[1]](Robot.from_urdf(find_urdf("panda")))
