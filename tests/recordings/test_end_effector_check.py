"""Validation of a mapping against recorded end-effector positions."""

from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

from ioi_lightning import InputError
from ioi_lightning.recordings.end_effector_check import check_end_effector_positions
from ioi_lightning.recordings.episode import Episode
from ioi_lightning.recordings.formats import open_recording
from ioi_lightning.recordings.mapping import parse_mapping
from ioi_lightning.robot.embodiment import Embodiment
from tests.helpers import open_source
from tests.recordings.samples import write_robotwin

FRAME_COUNT = 60
ARM_JOINTS = np.sin(np.linspace(0, 3, FRAME_COUNT))[:, None] * (0.5, 1.2, 0.9, -0.9, 0.2, 0.4)
BIMANUAL_JOINTS = np.tile(ARM_JOINTS, 2)
SINGLE_ARM_LINKS = ["left_link6", "right_link6"]


def make_embodiment(content, directory):
    """Return the mapping's embodiment without its gripper joints."""
    mapping = parse_mapping(content, directory / "ioi.yaml")
    joint_names = [name for action in mapping.actions for name in action.joints if len(action.joints) > 1]
    return Embodiment(mapping.build_robot(), joint_names, {})


def make_episode(embodiment, links, directory="demo_clean"):
    """Return an episode in which the positions of ``links`` lag ``BIMANUAL_JOINTS`` by two rows, with 4 mm of noise."""
    delayed_joints = BIMANUAL_JOINTS[np.maximum(np.arange(FRAME_COUNT) - 2, 0)]
    noise = np.random.default_rng(0).normal(0, 0.004, (FRAME_COUNT, 3))
    names = ("left_endpose", "right_endpose")
    signals = {name: embodiment.pose_of(link, delayed_joints)[:, :3, 3] + noise for name, link in zip(names, links)}
    return Episode("0", FRAME_COUNT, Path(directory, "data/episode0.hdf5"), lambda: signals, {}, hands=names)


@pytest.fixture(scope="module")
def load_robotwin(public_data):
    def load(name, distance=0.6, **content):
        directory = public_data / "robotwin_embodiments" / name
        return make_embodiment({"robotwin": str(directory), "distance": distance} | content, directory)

    return load


def test_droid_passes_with_commanded_joints_and_a_moved_base_but_not_with_wrong_units(public_data):
    part = {"urdf": "panda", "xyz": [1, 2, 3], "rpy": [0.1, 0, 2]}
    panda = make_embodiment({"robot": part, "actions": [{"joints": "panda_joint1..7", "units": "radians"}]}, Path())
    _, recording = open_recording(str(public_data / "droid"))
    for episode in recording.episodes[:3]:
        signals = episode.signals()
        check_end_effector_positions(episode, panda, signals["observation.state.joint_position"])
        check_end_effector_positions(episode, panda, signals["action.joint_position"])
        with pytest.raises(InputError, match="cartesian_position is .* mm from the mapping's end effector"):
            check_end_effector_positions(episode, panda, np.radians(signals["observation.state.joint_position"]))


@pytest.mark.parametrize("name", ["ARX-X5", "piper"])
def test_wrong_robotwin_embodiment_or_distance_is_rejected(name, load_robotwin):
    embodiment = load_robotwin(name)
    episode = make_episode(embodiment, SINGLE_ARM_LINKS)
    check_end_effector_positions(episode, embodiment, BIMANUAL_JOINTS)
    for wrong_embodiment in (load_robotwin("aloha-agilex"), load_robotwin(name, distance=0.8)):
        with pytest.raises(InputError, match="episode0.hdf5.*of another robot"):
            check_end_effector_positions(episode, wrong_embodiment, BIMANUAL_JOINTS)


def test_opening_a_source_with_the_wrong_embodiment_fails(public_data, load_robotwin, tmp_path):
    signals = make_episode(load_robotwin("piper"), SINGLE_ARM_LINKS).signals()
    for path in write_robotwin(tmp_path, 2026).rglob("*.hdf5"):
        with h5py.File(path, "a") as file:
            for side in ("left", "right"):
                file[f"state/{side}_arm_joint_states"][:] = ARM_JOINTS[::3]
                file[f"state/{side}_ee_poses"] = np.pad(signals[f"{side}_endpose"][::3], ((0, 0), (0, 4)))
    with pytest.raises(InputError, match="left_endpose is .* of another robot"):
        open_source(tmp_path, public_data / "robotwin_embodiments/aloha-agilex")


def test_robotwin_robot_passes_with_another_base_pose(load_robotwin):
    aloha = load_robotwin("aloha-agilex")
    episode = make_episode(aloha, ["fl_link6", "fr_link6"])
    check_end_effector_positions(episode, aloha, BIMANUAL_JOINTS)
    aloha_at_origin = load_robotwin("aloha-agilex", robot="urdf/arx5_description_isaac.urdf")
    check_end_effector_positions(episode, aloha_at_origin, BIMANUAL_JOINTS)


def test_directory_name_identifies_the_robot_if_no_poses_are_recorded(load_robotwin):
    aloha = load_robotwin("aloha-agilex")
    episode = make_episode(aloha, [], "aloha/lift_pot/aloha-agilex_clean_50")
    check_end_effector_positions(episode, aloha, BIMANUAL_JOINTS)
    piper_episode = replace(episode, file=Path("aloha/lift_pot/piper_clean_50/data/episode0.hdf5"))
    with pytest.raises(InputError, match="named for the robot piper, but would be drawn as aloha"):
        check_end_effector_positions(piper_episode, aloha, BIMANUAL_JOINTS)
