"""Measures the accuracy of ``ioi calibrate`` on simulated video, whose ground truth is known.

Run it with ``python -m benchmarks.calibration``.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from ioi_lightning.calibration.calibrate import calibrate
from ioi_lightning.config.settings import SimSettings
from ioi_lightning.media.video import write_mp4
from ioi_lightning.sim.simulated_source import SimulatedSource

EPISODE_COUNT = 6
LAG = 2
SIGNS = np.array([1, 1, 1, -1, 1, 1, 1, 1])
OFFSETS = np.radians([0, 20, -20, 20, -20, 20, -20, 0])
"""The true joints are ``SIGNS * recorded + OFFSETS``."""


def write_recording(directory: Path) -> np.ndarray:
    """Write episodes with wrong signs, offsets and lag to ``directory``, and return the true ``camera_from_world``."""
    source = SimulatedSource(SimSettings(episodes=EPISODE_COUNT), (256, 256), 1500)
    header = ",".join(source.embodiment.joint_names)
    for index in range(EPISODE_COUNT):
        episode = source.read_episode(index)
        write_mp4(directory / f"{index}.mp4", list(episode.frames)[:-LAG], 10)
        recorded_joints = (episode.joints[LAG:] - OFFSETS) * SIGNS
        np.savetxt(directory / f"{index}.csv", recorded_joints, delimiter=",", header=header, comments="")
    assert episode.calibration is not None
    return episode.calibration.camera_from_world[0, 0]


def main() -> None:
    """Calibrate a simulated recording, and print the errors and the CPU time."""
    with tempfile.TemporaryDirectory() as temp_directory:
        data_directory = Path(temp_directory) / "data"
        true_pose = write_recording(data_directory)
        start = time.process_time()
        result = calibrate(data_directory, Path(temp_directory) / "new.yaml", "panda")
        cpu_seconds = time.process_time() - start
    print("\n".join(result.summary))
    camera = result.mapping.get_fixed_camera("camera", "0")
    assert camera is not None
    pose_error = true_pose @ np.linalg.inv(np.array([*camera.camera_from_world, (0, 0, 0, 1)]))
    action = result.mapping.actions[0]
    print(f"Rotation error: {np.degrees(Rotation.from_matrix(pose_error[:3, :3]).magnitude()):.2f} degrees")
    print(f"Translation error: {100 * np.linalg.norm(pose_error[:3, 3]):.2f} cm")
    print(f"Maximum offset error: {np.degrees(np.abs(action.offset - OFFSETS[:7]).max()):.2f} degrees")
    print(f"Signs correct: {np.allclose(action.scale, SIGNS[:7])}")
    print(f"Lag: {action.lag}, expected {LAG}")
    print(f"CPU seconds: {cpu_seconds:.0f}")


if __name__ == "__main__":
    main()
