import numpy as np
import pytest

from experiments.teleop.controller import EndEffectorController
from experiments.teleop.session import TeleopSession
from ioi_lightning import SimEnv, WorldModelEnv
from ioi_lightning.env.backends import WorldModelBackend
from ioi_lightning.env.loading import open_model

pytestmark = pytest.mark.slow


def test_session_frames_match_both_environments_for_the_same_joints():
    model = open_model("demo")
    session = TeleopSession(WorldModelBackend(model), EndEffectorController(model.rig), scene_seed=3)
    states = []
    for command in [[0, 0, -1, 0, 0]] * 2 + [[1, 0, 0, 0, -1]] * 6:
        session.step(np.array(command))
        states.append(session.state)

    def replay_joints(env):
        env.reset(seed=3)
        *_, info = env.step([state.joints for state in states])
        return info["frames"]

    # The first two frames were predicted speculatively, before the command changed within their chunk.
    predicted_frames = np.array([state.predicted_frame for state in states[2:]], int)
    mean_error = np.abs(predicted_frames - replay_joints(WorldModelEnv(model))[2:]).mean()
    assert mean_error < 0.02  # Allows for rounding differences in a few pixels.
    np.testing.assert_array_equal([state.true_frame for state in states], replay_joints(SimEnv(model.data)))
