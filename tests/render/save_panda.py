"""Saves a posed Panda mesh for the pytorch3d environment, whose Python is too old for the rest of the package."""

import sys
from dataclasses import asdict

import numpy as np

from ioi_lightning import Robot
from ioi_lightning.robot.bundled import find_urdf

robot = Robot.from_urdf(find_urdf("panda"))
poses = robot.forward_kinematics([[0.4, 0.2, 0, -1.9, 0.3, 2.1, 0.8, 0.04]])
np.savez(sys.argv[1], poses=poses, **asdict(robot.mesh))
