"""A render of the robot's kinematic skeleton through the calibrated camera."""

import colorsys
from dataclasses import replace
from functools import cached_property
from itertools import dropwhile

import numpy as np

from ioi_lightning.controls.base import VideoControl
from ioi_lightning.render.camera import Calibration
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.robot.urdf import Joint

_RELATIVE_RADIUS = 0.018
"""A bone's radius, as a fraction of the workspace's longest side."""
_HUE_STEP = 0.382
"""The golden angle as a fraction of the hue circle, which gives adjacent links distinct colours."""


class Skeleton(VideoControl):
    """One cylinder per bone, coloured by link, on a black background."""

    name = "skeleton"
    calibrated = True

    def __call__(self, joints: np.ndarray, camera: Calibration) -> np.ndarray:
        renderer = replace(self.renderer, background=(0.0, 0.0, 0.0))
        return self.rig.perspective(joints, camera, self.data.size, renderer, self._skeleton_mesh).rgb

    @cached_property
    def _skeleton_mesh(self) -> Mesh:
        from trimesh import creation

        radius = _RELATIVE_RADIUS * np.ptp(self.rig.workspace, axis=0).max()
        bones = []
        for link_index, end in self._find_bone_ends():
            if np.linalg.norm(end) > radius / 10:
                cylinder = creation.cylinder(radius, segment=[np.zeros(3), end], sections=8)
                colour = colorsys.hsv_to_rgb(link_index * _HUE_STEP % 1, 0.8, 1)
                bones.append(Mesh.from_triangles(cylinder.vertices, cylinder.faces, colour, link_index))
        return Mesh.concatenate(bones)

    def _find_bone_ends(self) -> list[tuple[int, np.ndarray]]:
        """Return each bone's link index, and its end point in that link's frame.

        A bone runs from a link's origin to each joint that leads to a visible link. For a leaf link, it runs to twice
        the center of the mesh's bounding box.
        """
        robot = self.rig.embodiment.robot
        mesh = self.rig.mesh
        visible_links = [robot.link_names[link_index] for link_index in np.unique(mesh.parts)]
        joints: dict[str, Joint] = {}
        for link in visible_links:
            path = robot.description.get_joint_path(link)
            visible_path = dropwhile(lambda joint: joint.parent not in visible_links, path)
            joints |= {joint.name: joint for joint in visible_path}
        ends = [(robot.link_names.index(joint.parent), np.array(joint.origin[:3])) for joint in joints.values()]
        for link_index in sorted(set(mesh.parts.tolist()) - {link_index for link_index, _ in ends}):
            vertices = mesh.vertices[mesh.parts == link_index]
            ends.append((link_index, vertices.min(0) + vertices.max(0)))
        return ends
