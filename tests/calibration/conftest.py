import pytest

from tests.calibration.synthetic_video import write_robot


@pytest.fixture
def embodiment(tmp_path):
    return write_robot(tmp_path / "robot" / "arm.urdf")


@pytest.fixture
def mapping_file(embodiment, tmp_path):
    """An uncalibrated mapping for ``embodiment``."""
    file = tmp_path / "robot" / "initial.yaml"
    file.write_text("robot: arm.urdf\nactions: [{joints: [pan, lift, elbow], units: radians}]")
    return file
