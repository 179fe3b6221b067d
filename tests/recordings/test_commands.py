"""Finding the commanded signals, and checking them against the measured joints."""

import numpy as np
import pytest

from ioi_lightning import InputError
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.commands import check_commands, find_commanded_actions
from ioi_lightning.recordings.episode import Recording
from ioi_lightning.recordings.formats import open_recording
from ioi_lightning.recordings.mapping import Action, load_mapping
from tests.recordings.lerobot_samples import make_sinusoids, open_source, write_dataset
from tests.recordings.samples import SO101_JOINT_NAMES

COLUMN_NAMES = [f"{name}.pos" for name in SO101_JOINT_NAMES]
STATE = make_sinusoids(0, 6) * 40 + (0, 10, -10, 20, 0, 50)
NEXT_STATE = np.concatenate([STATE[1:], STATE[-1:]])


def write_episode(root, action, action_names=None):
    names = {"observation.state": COLUMN_NAMES, "action": action_names}
    return write_dataset(root, [{"observation.state": STATE, "action": action}], names)


@pytest.mark.parametrize("mapping", ["so101_degrees", "so101_percent"])
def test_commands_are_matched_by_column_name(tmp_path, mapping):
    write_episode(tmp_path, NEXT_STATE[:, ::-1], [f"target_{name}" for name in SO101_JOINT_NAMES[::-1]])
    source = open_source(tmp_path, mapping, commanded=True)
    np.testing.assert_allclose(source.read_joints(0)[1:], source.read_trajectory(0)[1:])
    assert source.sources[0].signal_names == ("action",)
    assert "data.commanded changes nothing" in source.notes[-1]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (STATE, "holds no commands"),
        (np.concatenate([STATE[:1], STATE[:-1]]), r"repeats them 1 row\(s\) later"),
        (np.column_stack([(NEXT_STATE - STATE)[:, :5], NEXT_STATE[:, 5]]), "shoulder_lift, .* do not follow"),
        (NEXT_STATE[:, [1, 0, 2, 3, 4, 5]], "measured shoulder_pan, shoulder_lift do not follow"),
        (np.add(NEXT_STATE, (0, 0, 0, 0, 45, 0)), "measured wrist_roll do not follow"),
        (NEXT_STATE * (1, 1, 1, 1, 1, 0.01), "measured gripper do not follow"),
        (NEXT_STATE * (1, 1, 1, 1, 1, -1) + (0, 0, 0, 0, 0, 100), "measured gripper do not follow"),
        (NEXT_STATE[:, :3], "Name it with 'commanded'"),
    ],
)
def test_signal_that_does_not_lead_the_joints_is_rejected(tmp_path, action, message):
    write_episode(tmp_path, action)
    with pytest.raises(InputError, match=message):
        open_source(tmp_path, "so101_degrees", commanded=True)


@pytest.mark.parametrize("seed", range(5))
def test_delayed_noisy_tracking_with_a_blocked_gripper_is_accepted(seed):
    mapping = load_mapping("so101_degrees")
    embodiment = ActionConverter(mapping.build_robot(), mapping.actions, {}).embodiment
    rng = np.random.default_rng(seed)
    commanded = np.sin(np.arange(200)[:, None] * rng.uniform(0.02, 0.15, 6))
    measured = commanded.copy()
    for row in range(1, 200):
        measured[row] = 0.8 * measured[row - 1] + 0.2 * commanded[row]
    measured += rng.normal(0.05, 0.005, measured.shape)
    measured[:, 5] = np.maximum(measured[:, 5], 0.4)
    check_commands(measured, commanded, embodiment, "episode")
    with pytest.raises(InputError, match="holds no commands"):
        check_commands(commanded, measured, embodiment, "episode")


@pytest.mark.parametrize(
    ("state_key", "command_key"),
    [
        ("observation.state.joint_position", "action.joint_position"),
        ("state.joints", "action.joints"),
        ("state", "actions"),
        ("observations/qpos", "action"),
    ],
)
def test_conventional_command_signals_need_no_entry_in_the_mapping(state_key, command_key):
    action = Action(read=f"{state_key}[1:3]", joints=["a", "b"], units="radians")
    signals = {state_key: STATE, command_key: NEXT_STATE}
    (commanded,) = find_commanded_actions(Recording("any", []), [action], signals, "data")
    assert (commanded.read, commanded.leads) == ((f"{command_key}[1]", f"{command_key}[2]"), 1)


@pytest.mark.slow
@pytest.mark.parametrize(("path", "mapping_name"), [("droid", "droid"), ("so101_pick/take_a", "so101_older")])
def test_real_teleoperation_is_accepted(public_data, path, mapping_name):
    _, recording = open_recording(str(public_data / path))
    mapping = load_mapping(mapping_name)
    robot = mapping.build_robot()
    actions = find_commanded_actions(recording, mapping.actions, recording.episodes[0].signals(), path)
    converters = [ActionConverter(robot, conversions, {}) for conversions in (mapping.actions, actions)]
    for episode in recording.episodes:
        measured, commanded = (converter(episode.signals(), episode.id) for converter in converters)
        assert not np.allclose(measured, commanded)
        check_commands(measured, commanded, converters[0].embodiment, episode.id)
