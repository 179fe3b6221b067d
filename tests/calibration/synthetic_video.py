"""Renders video of a three-joint robot arm through a known camera."""

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

from ioi_lightning.media.video import write_mp4
from ioi_lightning.render.camera import Camera, build_intrinsics, look_at
from ioi_lightning.render.renderer import Renderer
from ioi_lightning.robot.embodiment import Embodiment
from ioi_lightning.robot.robot import Robot

SIZE = (240, 320)
JOINT_NAMES = ["pan", "lift", "elbow"]
MEAN_JOINTS = np.array([0.0, 0.5, 1.0])
AMPLITUDES = np.array([0.9, 0.6, 0.7])


def _format_link(name, length, seed):
    """Return the URDF of a beam with small coloured boxes, which provide corners to track."""
    generator = np.random.default_rng(seed)
    boxes = [((0, 0, length / 2), (0.06, 0.05, length), (0.95, 0.95, 0.9))]
    for height in np.linspace(0.1, 0.9, 8) * length:
        position = (*generator.choice([-0.025, 0.025], 2), height)
        boxes.append((position, (0.03, 0.03, 0.02), generator.uniform(0, 1, 3)))
    visuals = "".join(
        '<visual><origin xyz="{} {} {}"/><geometry><box size="{} {} {}"/></geometry>'
        '<material name=""><color rgba="{} {} {} 1"/></material></visual>'.format(*position, *size, *colour)
        for position, size, colour in boxes
    )
    return f'<link name="{name}">{visuals}</link>'


def write_robot(file):
    """Write the robot's URDF to ``file``, and return its embodiment."""
    lengths = {"base": 0.08, "turret": 0.1, "upper": 0.26, "fore": 0.24}
    text = "".join(_format_link(name, length, seed) for seed, (name, length) in enumerate(lengths.items()))
    links = list(lengths)
    for joint, parent, child, axis in zip(JOINT_NAMES, links, links[1:], ("0 0 1", "0 1 0", "0 1 0")):
        text += (
            f'<joint name="{joint}" type="revolute"><parent link="{parent}"/><child link="{child}"/>'
            f'<origin xyz="0 0 {lengths[parent]}"/><axis xyz="{axis}"/><limit lower="-1" upper="1.8"/></joint>'
        )
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f'<robot name="arm">{text}</robot>')
    return Embodiment(Robot.from_urdf(file), JOINT_NAMES, {})


def sample_trajectory(seed, frame_count, amplitudes=AMPLITUDES):
    """Return (frame_count, 3) joint values. Each joint follows the mean of two random sinusoids."""
    generator = np.random.default_rng(seed)
    frequencies = generator.uniform(0.06, 0.2, (2, len(JOINT_NAMES)))
    phases = generator.uniform(0, 7, (2, len(JOINT_NAMES)))
    return MEAN_JOINTS + amplitudes * np.sin(np.arange(frame_count)[:, None, None] * frequencies + phases).mean(1)


def make_camera(position):
    return Camera(build_intrinsics(280, SIZE), look_at(np.array(position, float), np.array([0.15, 0, 0.25])), SIZE)


def make_background(seed):
    """Return an image of ``SIZE`` with randomly coloured squares."""
    squares = np.random.default_rng(seed).integers(20, 110, (12, 16, 3), np.uint8)
    return np.roll(squares.repeat(20, 0).repeat(20, 1), (9 * seed, 9 * seed), (0, 1))


def render_video(embodiment, joints, camera, background_seed=0):
    """Render at twice ``SIZE`` and downsample, so that edges are antialiased as in real video."""
    poses = embodiment.forward_kinematics(joints)
    output = Renderer(samples=1)(embodiment.robot.mesh, poses, camera.resize((2 * SIZE[0], 2 * SIZE[1])))
    background = make_background(background_seed).repeat(2, 0).repeat(2, 1)
    frames = (cv2.copyTo(rgb, (parts >= 0).view(np.uint8), background.copy()) for rgb, parts in zip(*output))
    return np.stack([cv2.resize(frame, SIZE[::-1], interpolation=cv2.INTER_AREA) for frame in frames])


def write_episode(stem, frames, joints):
    write_mp4(stem.with_suffix(".mp4"), frames, 10)
    np.savetxt(stem.with_suffix(".csv"), joints, delimiter=",", header=",".join(JOINT_NAMES), comments="")


def compute_pose_error(actual, expected):
    """Return the angle in degrees and the distance in centimetres between two cameras."""
    poses = [np.array(camera.camera_from_world)[:3] for camera in (actual, expected)]
    positions = [-pose[:, :3].T @ pose[:, 3] for pose in poses]
    rotation = Rotation.from_matrix(poses[0][:, :3] @ poses[1][:, :3].T)
    return np.degrees(rotation.magnitude()), 100 * np.linalg.norm(positions[0] - positions[1])
