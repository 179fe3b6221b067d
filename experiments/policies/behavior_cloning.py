"""The base class, the state and action encoding, and the loss of the bundled behaviour cloning policies.

Once per action chunk, a network receives visual features, the end-effector pose and the time step. It predicts the
next ``CHUNK_LENGTH`` poses, which inverse kinematics converts to joint targets. A pose is (x, y, z, yaw, gripper
opening), in metres and radians.
"""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from experiments.policies.demonstrations import CHUNK_LENGTH
from ioi_lightning.env.gym import BatchedEnv, Observation
from ioi_lightning.env.policy import Policy
from ioi_lightning.robot.robot import Robot
from ioi_lightning.sim.expert import commands_to_path, path_to_commands
from ioi_lightning.sim.tasks import EPISODE_STEPS, GRIPPER_OPEN

CHUNK_COUNT = EPISODE_STEPS // CHUNK_LENGTH
ENCODED_POSE_DIM = 6
STATE_NOISE_STD = np.array([0.2] * ENCODED_POSE_DIM + [0.0] * CHUNK_COUNT)
"""Training noise on the state. Without it, a policy extrapolates its own pose and ignores the objects."""

_POSITION_CENTER = np.array([0.5, 0.0, 0.15])
_POSITION_SCALE = 0.1
_POSITION_BOUNDS = np.array([(0.2, -0.4, 0.015), (0.75, 0.4, 0.5)])
_MAX_YAW = 1.9


class BehaviorCloningPolicy(Policy):
    """A policy that predicts chunks of end-effector poses. Subclasses implement ``predict_poses``."""

    needs_fixed_camera = True

    def __init__(self, robot: Robot) -> None:
        self._robot = robot

    def reset(self, env: BatchedEnv) -> None:
        """Reset the time step."""
        self._chunk_index = 0

    def predict_poses(self, frames: np.ndarray, states: np.ndarray) -> list[np.ndarray]:
        """Return each episode's next encoded poses (CHUNK_LENGTH * 6,), given frames (B, H, W, 3) and states (B, S)."""
        raise NotImplementedError

    def act(self, observation: Observation) -> np.ndarray:
        """Return joint targets (B, CHUNK_LENGTH, J)."""
        joints = observation["agent_pos"].astype(float)
        poses = commands_to_path(self._robot, joints)
        predictions = self.predict_poses(observation["pixels"], _encode_states(poses, self._chunk_index))
        self._chunk_index += 1
        actions = []
        for prediction, current_pose, current_joints in zip(predictions, poses, joints):
            trajectory = _decode_poses(prediction.reshape(CHUNK_LENGTH, -1), current_yaw=current_pose[3])
            actions.append(path_to_commands(self._robot, trajectory, current_joints))
        return np.stack(actions)


def build_training_pairs(poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split pose trajectories (N, T, 5) into one training pair per chunk.

    Returns:
        The states (CHUNK_COUNT, N, S), and the encoded poses that follow them (CHUNK_COUNT, N, CHUNK_LENGTH * 6).
    """
    states = np.stack([_encode_states(poses[:, index * CHUNK_LENGTH], index) for index in range(CHUNK_COUNT)])
    targets = _encode_poses(poses[:, 1:]).reshape(len(poses), CHUNK_COUNT, -1).swapaxes(0, 1)
    return states, targets


def compute_imitation_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """Return the smooth L1 loss between encoded poses."""
    return F.smooth_l1_loss(predictions, targets, beta=0.05)


def _encode_poses(poses: np.ndarray) -> np.ndarray:
    """Normalize poses (..., 5) to (..., 6). The yaw is doubled, since a rotation by pi gives the same grasp."""
    position = (poses[..., :3] - _POSITION_CENTER) / _POSITION_SCALE
    double_yaw = 2 * poses[..., 3:4]
    opening = poses[..., 4:] / GRIPPER_OPEN
    return np.concatenate([position, np.cos(double_yaw) / 2, np.sin(double_yaw) / 2, opening], -1)


def _decode_poses(encoded_poses: np.ndarray, current_yaw: float) -> np.ndarray:
    """Invert ``_encode_poses`` for a trajectory (T, 6), with the yaw unwrapped from ``current_yaw``."""
    position = (encoded_poses[:, :3] * _POSITION_SCALE + _POSITION_CENTER).clip(*_POSITION_BOUNDS)
    wrapped_yaw = np.arctan2(encoded_poses[:, 4], encoded_poses[:, 3]) / 2
    yaw = np.unwrap([current_yaw, *wrapped_yaw], period=np.pi)[1:].clip(-_MAX_YAW, _MAX_YAW)
    opening = encoded_poses[:, 5].clip(0, 1) * GRIPPER_OPEN
    return np.column_stack([position, yaw, opening])


def _encode_states(poses: np.ndarray, chunk_index: int) -> np.ndarray:
    """Concatenate the encoded ``poses`` (B, 5) with a one-hot encoding of ``chunk_index``."""
    one_hot = np.arange(CHUNK_COUNT) == min(chunk_index, CHUNK_COUNT - 1)
    return np.concatenate([_encode_poses(poses), np.tile(one_hot, (len(poses), 1))], 1)
