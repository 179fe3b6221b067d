"""Rendered controls and camera estimation, checked against the simulator's ground truth."""

from functools import partial

import numpy as np
import pytest

from ioi_lightning.calibration.evidence import Clip
from ioi_lightning.calibration.nominal_viewpoint import estimate_nominal_viewpoint
from ioi_lightning.calibration.viewpoint import Viewpoint, refine_viewpoint
from ioi_lightning.config.settings import SimSettings
from ioi_lightning.controls.control_set import ControlSet
from ioi_lightning.controls.lookup import find_control
from ioi_lightning.data.caches.rig_fitting import fit_rig
from ioi_lightning.data.calibration_noise import perturb_extrinsics
from ioi_lightning.data.tracks import Track
from ioi_lightning.render.camera import Calibration
from ioi_lightning.sim.scene_renderer import sample_camera
from ioi_lightning.sim.simulated_source import SimulatedSource
from tests.helpers import make_smoke_plan
from tests.tiny_dataset import TINY

SIZE = (64, 64)
MAX_FACES = 1500


def make_track(control_name, part_name=None):
    """Return the episode store and a control's track, for untextured simulated episodes."""
    overrides = {"data.size": 64, "data.sim.episodes": 12, "data.sim.textured": False}
    clip_index = make_smoke_plan("mkai", overrides).clip_index
    control_classes = [find_control(control_name)]
    controls = ControlSet(control_classes, fit_rig(clip_index, control_classes), clip_index.settings)
    return clip_index.store, Track(clip_index, controls.parts[part_name or control_name])


def get_default_extrinsics():
    return sample_camera(SIZE, False, np.random.default_rng(0)).camera_from_world


def project_to_normalized(points, camera_from_world):
    """Return the normalized image coordinates (N, 2) of homogeneous world ``points`` (N, 4)."""
    camera_points = points @ camera_from_world.T
    return camera_points[:, :2] / camera_points[:, 2:3]


@pytest.mark.slow
def test_perspective_render_is_aligned_in_time_with_the_robot_mask():
    store, track = make_track("perspective")
    rendered_mask = (track.compute_clip(0, 2)[:8] != 64).any(-1)
    true_mask = store.read_array(0, "labels") == 1

    def compute_miss_rate(first_frame):
        expected = true_mask[first_frame : first_frame + 8]
        return (expected & ~rendered_mask).sum() / expected.sum()

    assert compute_miss_rate(2) < 0.005
    assert compute_miss_rate(1) > 0.03
    assert compute_miss_rate(3) > 0.03


def test_orthographic_view_does_not_depend_on_the_clip():
    _, track = make_track("triview", "top")
    np.testing.assert_array_equal(track.compute_clip(1, 0)[4:], track.compute_clip(1, 4)[:5])


@pytest.mark.slow
def test_inferred_camera_reads_only_history_frames_and_no_calibration(monkeypatch):
    store, perspective_track = make_track("perspective")
    calibrated = perspective_track.compute_clip(2, 4)
    frames = np.array(store.read_frames(2))
    read_array = store.read_array

    def read_only_joints(episode, name):
        assert name == "joints"
        return read_array(episode, name)

    monkeypatch.setattr(store, "read_array", read_only_joints)
    _, inferred_track = make_track("inferred")
    inferred = inferred_track.compute_clip(2, 4)
    assert np.abs(inferred.astype(int) - calibrated).mean() < 2
    assert np.abs(inferred[0].astype(int) - calibrated[-1]).mean() > 2, "the robot does not move in this clip"

    frames[:4] = 0
    frames[5:] = 0
    monkeypatch.setattr(store, "read_frames", lambda _: frames)
    np.testing.assert_array_equal(inferred_track.compute_clip(2, 4), inferred)


@pytest.mark.slow
def test_inferred_warp_is_close_to_the_calibrated_warp():
    store, calibrated_track = make_track("warp")
    _, inferred_track = make_track("inferred_warp")
    frames = store.read_frames(2)[4:13] / 1.0
    calibrated_error, inferred_error = (
        np.square(track.compute_clip(2, 4) - frames).mean() for track in (calibrated_track, inferred_track)
    )
    assert max(calibrated_error, inferred_error) < 0.3 * np.square(frames[:1] - frames).mean()


@pytest.mark.slow
def test_refinement_recovers_a_moved_camera(panda):
    source = SimulatedSource(SimSettings(moving_camera=True), SIZE, MAX_FACES)
    nominal = Viewpoint(get_default_extrinsics(), 1.4)
    focal_length = 1.4 * SIZE[0]
    pixel_errors = []
    for episode in map(source.read_episode, range(5)):
        poses = panda.forward_kinematics(episode.joints[:1])
        estimate = refine_viewpoint(panda.mesh, poses, episode.frames[:1], nominal)
        link_origins = poses[0, :, :, 3]
        actual = project_to_normalized(link_origins, estimate.camera_from_world)
        expected = project_to_normalized(link_origins, episode.calibration.camera_from_world[0, 0])
        pixel_errors.append(focal_length * np.abs(actual - expected).mean())
    assert np.median(pixel_errors) < 0.5


def test_refinement_keeps_the_true_camera_under_domain_randomization(panda):
    source = SimulatedSource(SimSettings(textured=True), SIZE, MAX_FACES)
    for episode in map(source.read_episode, range(3)):
        calibration = episode.calibration
        expected = Viewpoint(calibration.camera_from_world[0, 0], calibration.intrinsics[0, 0, 0, 0] / SIZE[0])
        poses = panda.forward_kinematics(episode.joints[:1])
        assert refine_viewpoint(panda.mesh, poses, episode.frames[:1], expected) is expected


def test_perturbed_extrinsics_have_the_requested_error():
    original = get_default_extrinsics()
    calibration = Calibration(np.eye(3)[None, None], original[None, None])
    perturbed = perturb_extrinsics(calibration, 3, 4, np.random.default_rng(1)).camera_from_world[0, 0]
    relative_rotation = perturbed[:3, :3] @ original[:3, :3].T
    assert np.degrees(np.arccos((np.trace(relative_rotation) - 1) / 2)) == pytest.approx(3)
    displacement = np.linalg.inv(perturbed)[:3, 3] - np.linalg.inv(original)[:3, 3]
    assert np.linalg.norm(displacement) == pytest.approx(0.04)


@pytest.mark.slow
def test_close_up_camera_is_estimated_for_anisotropically_resized_frames():
    source = SimulatedSource(SimSettings(close_up=True), (256, 256), MAX_FACES)
    episodes = [source.read_episode(index) for index in range(4)]
    clip_loaders = [partial(Clip, episode.frames, episode.joints) for episode in episodes]
    viewpoint = estimate_nominal_viewpoint(source.embodiment, clip_loaders, (32, 64))
    calibration = episodes[0].calibration
    expected_intrinsics = calibration.intrinsics[0, 0] / [[4], [8], [1]]
    np.testing.assert_allclose(viewpoint.to_camera((32, 64)).intrinsics, expected_intrinsics, rtol=0.03)
    np.testing.assert_allclose(viewpoint.camera_from_world, calibration.camera_from_world[0, 0], atol=0.04)


@pytest.mark.slow
@pytest.mark.usefixtures("workspace_directory")
def test_fit_fails_before_training_if_the_camera_cannot_be_inferred(run_cli_expect_error, trained_directories):
    assert "cannot be inferred" in run_cli_expect_error("fit", *TINY, "--scheme", "mkai_plus", "--out", "run")
    assert not trained_directories
