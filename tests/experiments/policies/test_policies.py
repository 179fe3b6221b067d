import numpy as np
import pytest

from experiments.policies.color_detector import ColorDetector
from experiments.policies.color_policy import ColorFeaturePolicy
from experiments.policies.demonstrations import DemonstrationStore
from experiments.policies.keypoint_policy import KeypointPolicy
from experiments.policies.success_classifier import SuccessClassifier
from ioi_lightning import SimEnv
from ioi_lightning.config.settings import DataSettings, SimSettings
from ioi_lightning.sim.expert import commands_to_path, run_expert
from ioi_lightning.sim.scene_renderer import SceneRenderer

CLOSE_UP_SETTINGS = SimSettings(close_up=True)
MANIPULATED_OBJECT_LABEL = 2


@pytest.mark.parametrize(
    ("task", "tolerance_pixels"),
    # The pillar is 16 pixels tall, so its centroid is less well defined.
    [("place_cube", 1.5), ("stack_cubes", 1.5), ("unstack_cubes", 1.5), ("topple_pillar", 4)],
)
def test_detector_locates_the_manipulated_object_for_random_colors(panda, task, tolerance_pixels):
    errors = []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        episode = run_expert(panda, task, 2, False, rng)
        renderer = SceneRenderer(panda, episode.objects, CLOSE_UP_SETTINGS, (64, 64), rng)
        frames, labels = renderer.render(episode.world_from_part[:1])
        expected_center = np.argwhere(labels[0] == MANIPULATED_OBJECT_LABEL).mean(0)[::-1] + 0.5
        detected_center = 64 * (ColorDetector(frames).initial_detections[0, 0, :2] + 0.5)
        errors.append(np.linalg.norm(detected_center - expected_center))
    assert np.sort(errors)[-2] < tolerance_pixels  # One outlier is allowed.


@pytest.mark.slow
def test_success_rate_increases_with_demonstrations_and_the_classifier_matches_the_simulator():
    data = DataSettings(sim=CLOSE_UP_SETTINGS)
    store = DemonstrationStore(data, 50)
    classifier = SuccessClassifier(store)
    env = SimEnv(data, 40).batched(20, record=True)
    success_rates = {}
    for name in ("novice", "adept"):
        env.reset(seed=0, options={"task": "place_cube"})
        ColorFeaturePolicy(store, name).drive(env)
        success_rates[name] = env.success.mean()
        assert (classifier(env.video, "place_cube") == env.success).mean() >= 0.8
    assert success_rates["adept"] > success_rates["novice"] + 0.3

    # No object is detectable in a greyscale final frame, which must count as a failure.
    videos = env.video
    videos[:, -1] = videos[:, -1].mean(-1, keepdims=True)
    assert not classifier(videos, "place_cube").any()


@pytest.mark.slow
def test_keypoint_policy_moves_toward_the_button():
    data = DataSettings(sim=CLOSE_UP_SETTINGS.replace(fixed_colours=True))
    env = SimEnv(data, 20).batched(12, record=True)
    env.reset(seed=0, options={"task": "press_button"})
    button_image_x = ColorDetector(env.observation["pixels"]).initial_detections[:, 0, 0]
    store = DemonstrationStore(data, 24)
    KeypointPolicy(store).drive(env)
    poses = commands_to_path(store.robot, env.joints[:, 18])
    lateral_position = poses[:, 1] - poses[:, 0]  # The image's x axis is diagonal in the world frame.
    assert np.corrcoef(button_image_x, lateral_position)[0, 1] > 0.8
