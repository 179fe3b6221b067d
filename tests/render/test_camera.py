import cv2
import numpy as np

from ioi_lightning.render.camera import Calibration, Camera, look_at

POSITIONS = np.array([[1.2, 0.4, 0.8], [-0.5, 1.0, 0.6]])
PARAMETERS = np.array([[70.0, 64, 52, 25], [90, 95, 40, 30]])


def test_single_batched_and_per_frame_projections_match_opencv():
    poses = np.array([look_at(position, np.zeros(3)) for position in POSITIONS])
    cameras = Camera.from_parameters(PARAMETERS, poses, (60, 90))
    points = np.random.default_rng(0).uniform(-0.3, 0.3, (2, 5, 3))
    calibration = Calibration(cameras.intrinsics[:, None], poses[:, None])
    for index, (fx, fy, cx, cy) in enumerate(PARAMETERS):
        rotation_vector, _ = cv2.Rodrigues(poses[index, :3, :3])
        camera_matrix = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])
        expected = cv2.projectPoints(points[index], rotation_vector, poses[index, :3, 3], camera_matrix, None)[0][:, 0]
        np.testing.assert_allclose(cameras.project(points)[index], expected)
        np.testing.assert_allclose(cameras.select(index).project(points[index]), expected)
        np.testing.assert_allclose(cameras.select(index).resize((120, 45)).project(points[index]), expected * (0.5, 2))
        np.testing.assert_allclose(calibration.project(points[:, 0])[index], expected[0])
    np.testing.assert_allclose(cameras.position, POSITIONS)
