import cv2
import pytest

from ioi_lightning.calibration.stations import BackgroundEdges, StationClusterer
from tests.calibration.synthetic_video import make_background

BACKGROUND = make_background(0)


def warp_image(image, shift=(0, 0), degrees=0.0):
    matrix = cv2.getRotationMatrix2D((160, 120), degrees, 1)
    matrix[:, 2] += shift
    return cv2.warpAffine(image, matrix, (320, 240), borderMode=cv2.BORDER_REFLECT)


def assign_stations(*images):
    clusterer = StationClusterer()
    return [clusterer.assign_station(BackgroundEdges.from_frames([image])) for image in images]


def test_changed_lighting_and_moved_objects_keep_the_station():
    changed = BACKGROUND // 2
    changed[80:200, 100:260] = warp_image(BACKGROUND, (7, 4))[80:200, 100:260]
    assert assign_stations(BACKGROUND, make_background(1), changed) == [0, 1, 0]


@pytest.mark.parametrize("motion", [{"shift": (3, 0)}, {"shift": (0, -30)}, {"degrees": 3}])
def test_moved_camera_starts_a_new_station(motion):
    assert assign_stations(BACKGROUND, warp_image(BACKGROUND, **motion)) == [0, 1]


def test_parallel_edges_do_not_constrain_the_camera_pose():
    stripes = BACKGROUND[:, :1].repeat(320, 1)
    assert assign_stations(stripes, stripes) == [0, 1]


def test_camera_motion_within_an_episode_is_detected():
    assert BackgroundEdges.from_frames([BACKGROUND, warp_image(BACKGROUND, (4, 3))]).has_camera_moved
    assert not BackgroundEdges.from_frames([BACKGROUND, BACKGROUND // 2]).has_camera_moved
