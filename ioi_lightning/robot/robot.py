"""Forward kinematics and the visual mesh of a robot."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ioi_lightning.errors import InputError, format_list, make_unknown_name_error
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.robot import meshes
from ioi_lightning.robot.loading import read_description
from ioi_lightning.robot.materials import select_background_colour
from ioi_lightning.robot.meshes import MAX_FACES
from ioi_lightning.robot.urdf import RobotDescription, Visual, pose_to_matrix
from ioi_lightning.runtime.notes import emit_note
from ioi_lightning.storage import cache, revisions

if TYPE_CHECKING:
    import pytorch_kinematics
    import torch


class Robot:
    """A kinematic tree with visual geometry. Meshes are loaded lazily, so kinematics requires only the URDF.

    Args:
        description: The links and joints.
        draw: Glob patterns, such as ``fl_*``, that select the links to draw.
        max_faces: The target face count to which each mesh file is decimated.
        colours: RGB in [0, 1] for the links that match each glob pattern. The last match takes precedence.
    """

    def __init__(
        self,
        description: RobotDescription,
        draw: Sequence[str] = ("*",),
        max_faces: int = MAX_FACES,
        colours: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        self.description = description
        self.max_faces = max_faces
        self.link_names = list(description.links)
        self.colours = {pattern: tuple(map(float, colour)) for pattern, colour in (colours or {}).items()}
        for label, patterns in (("link to draw", draw), ("link to colour", self.colours)):
            for pattern in patterns:
                if not any(fnmatchcase(link, pattern) for link in self.link_names):
                    raise make_unknown_name_error(label, pattern, self.link_names)
        for pattern, colour in self.colours.items():
            if len(colour) != 3 or not all(0 <= value <= 1 for value in colour):
                raise InputError(
                    f"The colour of '{pattern}' is {list(colour)}. Specify red, green and blue, each from 0 to 1 "
                    "(divide by 255)."
                )
        self.drawn_links = [link for link in self.link_names if any(fnmatchcase(link, pattern) for pattern in draw)]
        self.joints = {
            joint.name: joint for joint in description.joints if joint.kind != "fixed" and joint.leader is None
        }
        self.joint_names = list(self.joints)
        """The J independent joints, in the URDF's order. Fixed and mimic joints are excluded."""
        self.limits = np.array([(joint.lower, joint.upper) for joint in self.joints.values()]).reshape(-1, 2)
        """(J, 2) lower and upper limits, in radians or metres."""
        self.rest_configuration = np.clip(0.0, *self.limits.T)
        """(J,) zeros, clamped to the limits."""

    @classmethod
    def from_urdf(cls, path: str | Path, draw: Sequence[str] = ("*",), max_faces: int = MAX_FACES) -> Robot:
        """Load the URDF or MJCF file at ``path``. ``draw`` and ``max_faces`` are as in the constructor."""
        return cls(read_description(Path(path)), draw, max_faces)

    def get_joint_indices(self, names: Sequence[str]) -> list[int]:
        """Return the index in ``joint_names`` of each of ``names``."""
        for name in names:
            if name not in self.joints:
                raise make_unknown_name_error("independent joint", name, self.joints)
        return [self.joint_names.index(name) for name in names]

    def make_configuration(self, values: Mapping[str, ArrayLike]) -> np.ndarray:
        """Return a configuration (..., J) with ``values`` by joint name, and ``rest_configuration`` elsewhere."""
        batch_shape = np.broadcast_shapes(*map(np.shape, values.values()))
        q = np.tile(self.rest_configuration, (*batch_shape, 1))
        for index, value in zip(self.get_joint_indices(list(values)), values.values()):
            q[..., index] = value
        return q

    def link_poses(self, q: ArrayLike | torch.Tensor) -> dict[str, torch.Tensor]:
        """Return each link's pose (..., 4, 4) in the root frame, for ``q`` (..., J) in the order of ``joint_names``."""
        return dict(zip(self.link_names, self._compute_poses(q).unbind(-3)))

    def forward_kinematics(self, q: ArrayLike) -> np.ndarray:
        """Return ``world_from_link`` (..., links, 4, 4) for ``q`` (..., J), as the renderer takes it with ``mesh``."""
        return self._compute_poses(np.asarray(q, float)).numpy()

    @cached_property
    def mesh(self) -> Mesh:
        """The triangles of all drawn links, each in its link's frame. A part index is an index in ``link_names``."""
        notes = list(self.description.notes)
        parts = [self._load_visual(link, visual, notes) for link, visual in self._list_drawn_visuals()]
        for note in dict.fromkeys(notes):
            emit_note(note)
        parts = [part for part in parts if len(part.faces)]
        if not parts:
            raise InputError(
                f"None of the links to draw ({format_list(self.drawn_links)}) has a <visual> with triangles. Add one "
                "to the URDF."
            )
        mesh = Mesh.concatenate(parts)
        return replace(mesh, chosen_backdrop=np.array(select_background_colour(mesh.background_colour, parts)))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the kinematics, and of the drawn geometry and colours. A missing mesh raises ``InputError``."""
        visuals = self._list_drawn_visuals()
        return cache.compute_digest(
            [astuple(joint) for joint in self.description.joints],
            [
                (link, visual.origin, visual.shape, visual.size, visual.colour, visual.filename, visual.texture)
                for link, visual in visuals
            ],
            [self._get_colour_override(link) for link in self.drawn_links],
            cache.digest_files(file for link, visual in visuals for file in meshes.list_visual_files(visual, link)),
            self.max_faces,
            revisions.RENDERING,
        )

    def _list_drawn_visuals(self) -> list[tuple[str, Visual]]:
        return [(link, visual) for link in self.drawn_links for visual in self.description.links[link]]

    def _get_colour_override(self, link: str) -> tuple[float, ...] | None:
        matches = [colour for pattern, colour in self.colours.items() if fnmatchcase(link, pattern)]
        return matches[-1] if matches else None

    def _load_visual(self, link: str, visual: Visual, notes: list[str]) -> Mesh:
        mesh = meshes.load_visual(visual, link, self.link_names.index(link), self.max_faces, notes)
        colour = self._get_colour_override(link)
        return replace(mesh, colours=np.full_like(mesh.colours, colour)) if colour else mesh

    def _compute_poses(self, q: ArrayLike | torch.Tensor) -> torch.Tensor:
        """Return (..., links, 4, 4) with the device and floating-point dtype of ``q``."""
        import torch

        values = q if isinstance(q, torch.Tensor) else torch.tensor(np.ascontiguousarray(q))
        joint_count = len(self.joints)
        if values.shape[-1:] != (joint_count,):
            raise InputError(
                f"Joint values of shape {tuple(values.shape)} must end in {joint_count}: {format_list(self.joints)}."
            )
        if not values.isfinite().all():
            raise InputError("Joint values contain NaN or infinity. Remove or interpolate those frames.")
        chain, coupling, offset, link_indices = self._chain
        batch_shape = values.shape[:-1]
        flat_values = values.reshape(batch_shape.numel(), joint_count).to("cpu", torch.float64)
        poses = chain.forward_kinematics_tensor(flat_values @ coupling + offset)[link_indices].transpose(0, 1)
        dtype = values.dtype if values.is_floating_point() else torch.float32
        return poses.reshape(*batch_shape, len(link_indices), 4, 4).to(values.device, dtype)

    @cached_property
    def _chain(self) -> tuple[pytorch_kinematics.Chain, torch.Tensor, torch.Tensor, list[int]]:
        """The pytorch-kinematics chain, ``coupling``, ``offset``, and the chain's frame index of each link.

        The library does not support mimic joints, so its joint values are ``q @ coupling + offset``.
        """
        import pytorch_kinematics as pk
        import torch

        frames = {name: pk.frame.Frame(name, pk.frame.Link(name)) for name in self.link_names}
        joints = {joint.name: joint for joint in self.description.joints}
        for joint in joints.values():
            origin = pk.Transform3d(matrix=torch.tensor(pose_to_matrix(joint.origin)), dtype=torch.float64)
            frames[joint.child].joint = pk.frame.Joint(joint.name, origin, joint.kind, joint.axis, torch.float64)
            frames[joint.parent].children.append(frames[joint.child])
        # The library requires at least one movable joint, so the root gets a dummy joint whose value is always zero.
        root = frames[self.description.roots[0]]
        root.joint = pk.frame.Joint("", joint_type="prismatic", dtype=torch.float64)
        world = pk.frame.Frame("")
        world.children.append(root)
        chain = pk.Chain(world, dtype=torch.float64)

        chain_joint_names = chain.get_joint_parameter_names()
        coupling = np.zeros((len(self.joints), len(chain_joint_names)))
        offset = np.zeros(len(chain_joint_names))
        for column, name in enumerate(chain_joint_names[1:], 1):
            joint = joints[name]
            multiplier = 1.0
            while joint.leader is not None:
                offset[column] += multiplier * joint.offset
                multiplier *= joint.multiplier
                joint = joints[joint.leader]
            if joint.name in self.joints:
                coupling[self.joint_names.index(joint.name), column] = multiplier
        link_indices = [chain.frame_to_idx[name] for name in self.link_names]
        return chain, torch.tensor(coupling), torch.tensor(offset), link_indices
