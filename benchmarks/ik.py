"""Time inverse kinematics along Panda trajectories against mink, on the same chain and with the same joint limits."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mink
import mujoco
import numpy as np
from lxml import etree

from benchmarks.timing import BenchmarkResult, measure_median_seconds, require_matching_outputs
from ioi_lightning.robot.bundled import find_urdf
from ioi_lightning.robot.ik import KinematicChain
from ioi_lightning.robot.robot import Robot

_LINK = "panda_link8"
_TOLERANCE = 1e-5
"""In meters and in radians."""
_MAX_ITERATIONS = 20


def _load_mujoco_model() -> Any:
    """Return the Panda as a MuJoCo model without meshes."""
    tree = etree.parse(find_urdf("panda"))
    etree.strip_elements(tree, "visual", "collision")
    spec = mujoco.MjSpec.from_string(etree.tostring(tree).decode())
    spec.compiler.fusestatic = False
    spec.compiler.boundmass = spec.compiler.boundinertia = 0.01
    return spec.compile()


def _solve_with_chain(chain: KinematicChain, targets: np.ndarray, initial_joints: np.ndarray) -> np.ndarray:
    return np.stack([chain.solve_ik(*episode).joints for episode in zip(targets, initial_joints)])


def _solve_with_mink(model: Any, targets: np.ndarray, initial_joints: np.ndarray) -> np.ndarray:
    configuration = mink.Configuration(model)
    task = mink.FrameTask(_LINK, "body", position_cost=1.0, orientation_cost=1.0)
    limits = [mink.ConfigurationLimit(model)]
    joints = np.empty((*targets.shape[:2], initial_joints.shape[1]))
    for episode, start in enumerate(initial_joints):
        configuration.update(np.pad(start, (0, model.nq - len(start))))
        for frame, target in enumerate(targets[episode]):
            task.set_target(mink.SE3.from_matrix(target))
            for _ in range(_MAX_ITERATIONS):
                if np.abs(task.compute_error(configuration)).max() < _TOLERANCE:
                    break
                velocity = mink.solve_ik(configuration, [task], 1.0, "daqp", damping=1e-8, limits=limits)
                configuration.integrate_inplace(velocity, 1.0)
            joints[episode, frame] = configuration.q[: len(start)]
    return joints


def run(include_compiled: bool) -> Iterator[BenchmarkResult]:
    """Yield one result per dataset size."""
    robot = Robot.from_urdf(find_urdf("panda"))
    generator = np.random.default_rng(0)
    chain = KinematicChain(robot, _LINK)
    model = _load_mujoco_model()
    for episode_count, frame_count in ((4, 50), (64, 150)):
        offsets = generator.uniform(-0.2, 0.2, (2, episode_count, 8)) * np.ptp(robot.limits, axis=1)
        first_joints, last_joints = robot.limits.mean(1) + offsets
        joints = np.linspace(first_joints, last_joints, frame_count, axis=1)
        targets = robot.link_poses(joints)[_LINK].double().numpy()
        runners = {
            "ioi": partial(_solve_with_chain, chain, targets, joints[:, 0, :7]),
            "mink": partial(_solve_with_mink, model, targets, joints[:, 0, :7]),
        }
        errors = {}
        for name, runner in runners.items():
            joints_with_gripper = np.pad(runner(), ((0, 0), (0, 0), (0, 1)))
            poses = robot.link_poses(joints_with_gripper)[_LINK].numpy()
            errors[name] = np.linalg.norm((poses - targets)[..., :3, 3], axis=-1).max()
        require_matching_outputs(max(errors.values()) < 2 * _TOLERANCE, f"position errors {errors}")
        note = f"maximum error {1000 * errors['ioi']:.4f} mm, against {1000 * errors['mink']:.4f}"
        seconds = measure_median_seconds(3, runners, warm_up=False)
        size = f"{episode_count} episodes x {frame_count}"
        yield BenchmarkResult("ik_vs_mink", size, seconds["ioi"], seconds["mink"], note)
