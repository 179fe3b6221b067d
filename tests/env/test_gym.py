"""The gymnasium environments of the simulator and of a world model."""

import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from ioi_lightning import InputError, SimEnv, WorldModelEnv
from ioi_lightning.sim.expert import path_to_commands
from ioi_lightning.sim.tasks import DEFAULT_TASKS, TASKS
from tests.helpers import make_smoke_plan

pytestmark = pytest.mark.slow


@pytest.fixture(params=[SimEnv, WorldModelEnv])
def env(request, toy_run):
    return request.param.from_run(toy_run, max_steps=10)


def make_ramp_actions(observation, frame_count):
    """Return joint targets that scale the current ones linearly from 100% to 80%."""
    return observation["agent_pos"][..., None, :] * np.linspace(1, 0.8, frame_count)[:, None]


def test_gymnasium_env_checker_passes(env):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*symmetric and normalized")  # Actions are joint values in radians.
        check_env(env, skip_render_check=True)
    assert np.array_equal(env.reset(seed=1)[0]["pixels"], env.render())


def test_both_backends_have_equal_initial_states_that_differ_from_training(toy_run):
    sim_env, model_env = (env_class.from_run(toy_run).batched(16) for env_class in (SimEnv, WorldModelEnv))
    observation, info = sim_env.reset(seed=0)
    model_observation, _ = model_env.reset(seed=0)
    assert sim_env.observation_space == model_env.observation_space and observation in sim_env.observation_space
    assert all(np.array_equal(observation[key], model_observation[key]) for key in ("pixels", "agent_pos"))
    assert info["task"].tolist() == 2 * list(DEFAULT_TASKS)
    training_joints = np.array([make_smoke_plan().clip_index.store.read_joints(episode)[0] for episode in range(16)])
    assert np.abs(observation["agent_pos"][:, None] - training_joints).max(-1).min() > 0.01


def test_action_chunk_gives_the_same_observation_as_single_actions(env):
    actions = make_ramp_actions(env.reset(seed=3)[0], 8)
    stepwise = [env.step(action)[0] for action in actions][-1]
    env.reset(seed=3)
    observation, _, _, truncated, info = env.step(actions)
    assert np.array_equal(observation["pixels"], stepwise["pixels"]) and len(info["frames"]) == 8 and not truncated
    _, _, terminated, truncated, info = env.step(actions)
    assert len(info["frames"]) == 2 and truncated and not terminated
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(actions)


def test_vector_env_matches_single_envs_and_resets_automatically(env):
    vector_env = env.batched(3, record=True)
    actions = make_ramp_actions(vector_env.reset(seed=[7, 2, 5])[0], 10)
    assert vector_env.step(actions)[3].all() and vector_env.video.shape == (3, 11, 32, 32, 3)
    env.reset(seed=2)
    assert np.abs(env.step(actions[1])[-1]["frames"].astype(int) - vector_env.video[1, 1:]).max() <= 2
    assert not vector_env.step(actions)[3].any() and vector_env.elapsed_steps == 0


def test_simulator_rewards_the_expert_and_not_an_idle_robot(panda):
    env = SimEnv(max_steps=40)
    scene = TASKS["lift_cube"](np.random.default_rng([3, list(TASKS).index("lift_cube"), 9]), np.zeros(2))
    initial_joints = env.reset(seed=9, options={"task": "lift_cube"})[0]["agent_pos"]
    assert env.step(np.tile(initial_joints, (40, 1)))[1] == 0
    env.reset(seed=9, options={"task": "lift_cube"})
    goals = path_to_commands(panda, np.array([point.pose for point in scene.waypoints]), initial_joints)
    actions = np.concatenate(
        [np.linspace(previous, goal, 10) for previous, goal in zip([initial_joints, *goals], goals)]
    )
    _, reward, _, _, info = env.step(actions)
    assert reward == 1 and info["is_success"]


def test_judge_determines_the_reward_from_a_custom_initial_state(toy_run):
    env = WorldModelEnv.from_run(toy_run, 4, lambda videos, task: videos[:, 0].mean((1, 2, 3)) > 200)
    observation, _ = env.reset(seed=0)
    assert env.step(make_ramp_actions(observation, 4))[1] == 0
    env.reset(options=observation | {"pixels": np.full_like(observation["pixels"], 255)})
    assert env.step(make_ramp_actions(observation, 4))[1] == 1


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [(np.degrees, "degrees"), (lambda action: action[:7], "shape"), (lambda action: action * np.nan, "NaN")],
)
def test_invalid_action_is_rejected_without_advancing_the_episode(env, corrupt, message):
    action = env.reset(seed=0)[0]["agent_pos"]
    with pytest.raises(InputError, match=message):
        env.step(corrupt(action))
    assert env.vector_env.elapsed_steps == 0
