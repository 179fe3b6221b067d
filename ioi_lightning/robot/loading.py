"""Loads a robot description from a file in any supported format."""

from pathlib import Path

from ioi_lightning.robot.gltf import orient_gltf_meshes
from ioi_lightning.robot.urdf import RobotDescription, read_urdf
from ioi_lightning.robot.urdf_xml import read_xml


def read_description(path: Path) -> RobotDescription:
    """Read the URDF or MJCF file at ``path``. Its root element determines the format."""
    root, _ = read_xml(path)
    if root.tag == "mujoco":
        from ioi_lightning.robot.mjcf import read_mjcf

        return read_mjcf(path)
    return orient_gltf_meshes(read_urdf(path), root, path)
