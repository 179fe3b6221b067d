import numpy as np
import pytest

from ioi_lightning.calibration.body import Body
from ioi_lightning.calibration.evidence import Clip, gather
from ioi_lightning.calibration.fit import fit_camera
from ioi_lightning.recordings.actions import ActionConverter
from ioi_lightning.recordings.formats import open_recording
from ioi_lightning.recordings.mapping import load_mapping

pytestmark = pytest.mark.slow


def test_droid_focal_length_matches_the_camera_specification(public_data):
    """A ZED 2 has a focal length of about 525 pixels at 1280 x 720. These frames were resized to 320 x 192."""
    _, recording = open_recording(str(public_data / "droid"))
    episode = next(episode for episode in recording.episodes if episode.id == "val/1799")
    mapping = load_mapping("droid")
    converter = ActionConverter(mapping.build_robot(), mapping.actions, mapping.hold)
    joints = converter(episode.signals(), episode.id)
    observations = gather([Clip(episode.cameras["1"].read(range(episode.length)), joints)])
    fit = fit_camera(Body(converter.embodiment, joints.mean(0)), observations)
    np.testing.assert_allclose(fit.estimate.camera.focal_length, (525 / 4, 525 * 192 / 720), rtol=0.05)
