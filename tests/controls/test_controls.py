"""The built-in controls against closed-form results, and their use by any scheme."""

import numpy as np
import pytest

from ioi_lightning import InputError, Robot
from ioi_lightning.config.settings import DataSettings
from ioi_lightning.controls.lookup import find_control
from ioi_lightning.controls.rig import Rig
from ioi_lightning.env.initial_state import InitialState
from ioi_lightning.env.rollout import Rollout
from ioi_lightning.render.camera import Calibration, build_intrinsics, look_at
from ioi_lightning.robot.embodiment import Embodiment
from tests.helpers import make_smoke_plan, train_run

URDF = """<robot name="r"><link name="base"/>
<link name="upper"><visual><origin xyz="0.25 0 0"/><geometry><box size="0.5 0.1 0.1"/></geometry></visual></link>
<link name="hand"><visual><origin xyz="0.1 0 0"/><geometry><box size="0.2 0.1 0.1"/></geometry></visual></link>
<joint name="shoulder" type="continuous"><parent link="base"/><child link="upper"/><axis xyz="0 0 1"/></joint>
<joint name="wrist" type="continuous"><parent link="upper"/><child link="hand"/><origin xyz="0.5 0 0"/>
<axis xyz="0 0 1"/></joint></robot>"""
WORKSPACE = np.array([[-1.0, -1, -1], [1, 1, 1]])


def build_control(name, tmp_path):
    (tmp_path / "arm.urdf").write_text(URDF)
    robot = Robot.from_urdf(tmp_path / "arm.urdf")
    return find_control(name)(Rig(Embodiment(robot, robot.joint_names, {}), WORKSPACE), DataSettings(size=128))


def build_camera(eye):
    return Calibration(
        build_intrinsics(128, (128, 128))[None, None], look_at(np.array(eye, float), np.zeros(3))[None, None]
    )


def test_hand_pose_matches_planar_forward_kinematics(tmp_path):
    shoulder, wrist = joints = np.random.default_rng(0).uniform(-3, 3, (2, 20))
    yaw = shoulder + wrist
    zero = np.zeros_like(yaw)
    position = [0.5 * np.cos(shoulder), 0.5 * np.sin(shoulder), zero]
    axes = [np.cos(yaw), np.sin(yaw), zero, -np.sin(yaw), np.cos(yaw), zero]
    actual = build_control("hand_pose", tmp_path)(joints.T, None)
    np.testing.assert_allclose(actual[:, :9], np.stack(position + axes, 1), atol=1e-5)


def test_depth_encodes_the_distance_of_the_nearest_face(tmp_path):
    """From 3 m along x, the box's faces lie at 2 m and 4 m. The arm points at the camera, and then away."""
    video = build_control("depth", tmp_path)(np.array([[0, 0], [np.pi, 0]]), build_camera([3, 0, 0]))
    assert video[:, 64, 64, 0].tolist() == pytest.approx([40 + 215 * (4 - 2.3) / 2, 40 + 215 * (4 - 3) / 2], abs=1)
    assert not video[:, :50].any()


def test_skeleton_draws_each_link_in_a_distinct_colour(tmp_path):
    camera = build_camera([0.01, 0, 3])
    (frame,) = build_control("skeleton", tmp_path)(np.array([[0.5, 1.2]]), camera)
    elbow = 0.5 * np.array([np.cos(0.5), np.sin(0.5), 0])
    forearm = np.array([np.cos(1.7), np.sin(1.7), 0])
    on_upper, on_hand, on_background = camera.project(np.array([elbow / 2, elbow + 0.15 * forearm, -elbow])).astype(int)
    colours = [frame[row, column] for column, row in (on_upper, on_hand, on_background)]
    assert colours[0].any() and colours[1].any() and not colours[2].any()
    assert colours[0].argmax() != colours[1].argmax()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "controls"),
    [("adaln", "hand_pose"), ("concat", "joints,hand_pose"), ("channels", "depth,skeleton"), ("mkai", "skeleton")],
)
def test_first_rollout_chunk_receives_the_same_controls_as_training(scheme, controls, tmp_path, monkeypatch):
    run = train_run(tmp_path, scheme, {"conditioner.controls": controls, "trainer.max_steps": 1})
    episode_index, clip_start = run.plan.clip_index.get_clips("test").table[1]
    expected = run.data.get_batch("test", np.array([1]), [0]).controls
    calls = []
    encode = run.model.conditioner.encode
    monkeypatch.setattr(run.model.conditioner, "encode", lambda controls: calls.append(controls) or encode(controls))
    clip = run.plan.clip_index.source.read_episode(episode_index).slice_frames(clip_start, clip_start + 9)
    state = InitialState(np.stack(list(clip.frames))[:1], clip.joints[:1], clip.calibration.rows(slice(1)))
    Rollout(run.model, [state]).extend(clip.joints[None, 1:])
    assert list(expected) == list(calls[0]) == controls.split(",")
    for name in expected:
        assert expected[name].std() > 0.01
        np.testing.assert_allclose(calls[0][name], expected[name], atol=0.01)


def test_control_of_the_wrong_modality_is_rejected():
    with pytest.raises(InputError, match="vectors"):
        make_smoke_plan("adaln", {"conditioner.controls": "depth"})
