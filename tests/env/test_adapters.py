"""The LeRobot and RoboTwin adapters, with stub policies."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ioi_lightning import InputError, SimEnv
from ioi_lightning.config.settings import DataSettings
from ioi_lightning.env.adapters import LeRobotPolicy, RoboTwinPolicy
from ioi_lightning.env.units import UnitConverter
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.mapping import load_mapping

DEGREES_MAPPING = """
actions:
  - {read: arm, joints: panda_joint1..7, units: degrees}
  - {read: gripper, joints: panda_finger_joint1, span: [0, 100], onto: [0.04, 0]}
"""


def make_reset_env(num_envs):
    env = SimEnv(max_steps=6).batched(num_envs, record=True)
    env.reset(seed=0)
    return env


def test_lerobot_policy_receives_batches_in_the_units_of_its_mapping(tmp_path):
    (tmp_path / "degrees.yaml").write_text(DEGREES_MAPPING)
    env = make_reset_env(2)
    calls = []

    def select_action(batch):
        calls.append(batch)
        return batch["observation.state"] + torch.tensor([2.0, 0, 0, 0, 0, 0, 0, 10])

    policy = SimpleNamespace(reset=lambda: calls.append("reset"), select_action=select_action)
    LeRobotPolicy(policy, cameras=["observation.images.top"], mapping=str(tmp_path / "degrees.yaml")).drive(env)
    assert calls[0] == "reset" and len(calls) == 7 and calls[1]["task"] == env.instructions
    assert np.allclose(calls[3]["observation.images.top"] * 255, env.video[:, 2].transpose(0, 3, 1, 2), atol=1e-3)
    assert np.allclose(env.joints[:, -1] - env.joints[:, 0], [np.radians(12), 0, 0, 0, 0, 0, 0, -0.024], atol=1e-5)


def test_robotwin_policy_steps_the_environment_and_observes_each_frame():
    env = make_reset_env(1)
    observed_frames = []

    def evaluate(task, model, observation):
        assert task.get_instruction() == "Push the cube onto the pad." and task.step_lim == 6
        for _ in range(4):
            task.take_action(observation["joint_action"]["vector"] * model)
            observation = task.get_obs()
            observed_frames.append(observation["observation"]["head_camera"]["rgb"])

    RoboTwinPolicy(evaluate, 0.97).drive(env)
    assert np.array_equal(observed_frames[:6], env.video[0, 1:]) and np.allclose(
        env.joints[0, 6], env.joints[0, 0] * 0.97**6
    )
    with pytest.raises(InputError, match="without acting"):
        RoboTwinPolicy(lambda *_: None, None).drive(make_reset_env(1))


def test_robotwin_vector_converts_to_the_same_joints_as_its_recordings(public_data):
    directory = str(public_data / "robotwin_embodiments/aloha-agilex")
    mapping = load_mapping(directory)
    converter = ActionConverter(mapping.build_robot(), mapping.actions, {})
    units = UnitConverter(SimpleNamespace(embodiment=converter.embodiment, data=DataSettings(mapping=directory)))
    vector = np.random.default_rng(0).uniform(0.3, 0.7, (5, 14))
    names = ("left_arm", "left_gripper", "right_arm", "right_gripper")
    signals = dict(zip(names, np.split(vector, [6, 7, 13], 1)))
    assert np.allclose(units.to_joints(vector), converter(signals, "test episode"))
    assert np.allclose(units.from_joints(units.to_joints(vector)), vector) and tuple(units.signal_columns) == names
