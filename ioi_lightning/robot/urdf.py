"""Parses the kinematic and visual elements of a URDF, and combines several URDFs into one robot."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ioi_lightning.errors import InputError, format_list, make_unknown_name_error
from ioi_lightning.robot.urdf_xml import Element, make_xacro_error, read_xml
from ioi_lightning.storage import cache

Floats = tuple[float, ...]
Pose = tuple[float, ...]
"""x, y, z, roll, pitch and yaw in metres and radians, as in a URDF's <origin>."""

IDENTITY_POSE: Pose = (0.0,) * 6
_PRIMITIVE_ATTRIBUTES = {
    "box": {"size": 3},
    "cylinder": {"radius": 1, "length": 1},
    "sphere": {"radius": 1},
    "capsule": {"radius": 1, "length": 1},
}
"""For each primitive, the number of values in each of its attributes."""
_JOINT_KINDS = {
    "revolute": "revolute",
    "continuous": "revolute",
    "prismatic": "prismatic",
    "fixed": "fixed",
    "floating": "fixed",
    "planar": "fixed",
}


class Surface(NamedTuple):
    """A triangle mesh that is held in memory."""

    face_vertices: np.ndarray
    """(faces, 3, 3) in metres."""
    colours: np.ndarray
    """(faces, 3) RGB in [0, 1], or NaN where ``Visual.colour`` applies."""

    @property
    def digest(self) -> str:
        """A hash of both arrays."""
        return cache.digest_bytes(self.face_vertices.tobytes(), self.colours.tobytes())


@dataclass(frozen=True)
class Visual:
    """A <visual> element of a link."""

    origin: Pose
    shape: str
    """mesh, surface, box, cylinder, sphere, ellipsoid or capsule."""
    size: Floats
    """A primitive's dimensions, or a mesh's scale."""
    colour: Floats | None
    filename: str
    """A mesh's URI, a surface's digest, or an empty string for a primitive."""
    urdf: Path
    """The file against which ``filename`` and ``texture`` are resolved."""
    texture: str = ""
    surface: Surface | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Joint:
    """A <joint> element. Its class name and field names are hashed into cache keys."""

    name: str
    kind: str
    """revolute, prismatic or fixed. Floating and planar joints are treated as fixed."""
    parent: str
    child: str
    origin: Pose = IDENTITY_POSE
    axis: Floats = (1.0, 0.0, 0.0)
    lower: float = -math.inf
    upper: float = math.inf
    leader: str | None = None
    """The joint that this one mimics. The value is then ``multiplier * leader + offset``."""
    multiplier: float = 1.0
    offset: float = 0.0


@dataclass(frozen=True)
class RobotDescription:
    """A tree of links, each with its visuals, that are connected by joints."""

    links: dict[str, tuple[Visual, ...]]
    joints: tuple[Joint, ...]
    notes: tuple[str, ...] = ()
    """Warnings from parsing."""

    @property
    def roots(self) -> list[str]:
        """The links that have no parent joint."""
        children = {joint.child for joint in self.joints}
        return [link for link in self.links if link not in children]

    def get_joint_path(self, link: str) -> list[Joint]:
        """Return the joints on the path from the root to ``link``."""
        if link not in self.links:
            raise make_unknown_name_error("link", link, self.links)
        joints_by_child = {joint.child: joint for joint in self.joints}
        path = []
        while link in joints_by_child:
            path.append(joints_by_child.pop(link))  # Removing the joint ends the loop on a cycle.
            link = path[-1].parent
        return path[::-1]

    def attach(
        self, part: RobotDescription, parent: str, pose: Pose = IDENTITY_POSE, prefix: str = ""
    ) -> RobotDescription:
        """Return a copy with ``part`` fixed to the link ``parent`` at ``pose``, and ``prefix`` on the part's names."""
        if parent not in self.links:
            raise make_unknown_name_error("parent link", parent, self.links)
        links = {prefix + name: visuals for name, visuals in part.links.items()}
        joints = [_add_prefix(joint, prefix) for joint in part.joints]
        duplicates = links.keys() & self.links.keys()
        duplicates |= {joint.name for joint in joints} & {joint.name for joint in self.joints}
        if duplicates:
            raise InputError(
                f"Two parts of the robot share the names {format_list(sorted(duplicates))}. Set a prefix for each."
            )
        root = prefix + part.roots[0]
        mount = Joint(f"{root}_mount", "fixed", parent, root, pose)
        return RobotDescription(self.links | links, (*self.joints, mount, *joints), self.notes + part.notes)


def _add_prefix(joint: Joint, prefix: str) -> Joint:
    leader = prefix + joint.leader if joint.leader else joint.leader
    return replace(
        joint, name=prefix + joint.name, parent=prefix + joint.parent, child=prefix + joint.child, leader=leader
    )


def pose_to_matrix(pose: Sequence[float]) -> np.ndarray:
    """Convert (x, y, z, roll, pitch, yaw) to a (4, 4) transform whose rotation is Rz(yaw) Ry(pitch) Rx(roll)."""
    cr, cp, cy = np.cos(pose[3:])
    sr, sp, sy = np.sin(pose[3:])
    return np.array([
        [cy * cp, cy * sp * sr - sy * cr, cy * sp * cr + sy * sr, pose[0]],
        [sy * cp, sy * sp * sr + cy * cr, sy * sp * cr - cy * sr, pose[1]],
        [-sp, cp * sr, cp * cr, pose[2]],
        [0, 0, 0, 1],
    ])  # fmt: skip


def matrix_to_pose(transform: np.ndarray) -> Pose:
    """Convert a (4, 4) transform to a pose. It is the inverse of ``pose_to_matrix``."""
    from scipy.spatial.transform import Rotation

    angles = Rotation.from_matrix(transform[:3, :3]).as_euler("xyz", suppress_warnings=True)
    # Poses are hashed into run ids, so the rounding errors that differ between processors are removed.
    return tuple((np.round([*transform[:3, 3], *angles], 12) + 0.0).tolist())


def read_urdf(path: Path) -> RobotDescription:
    """Parse the URDF at ``path``. Raises ``InputError`` if it is malformed or is a xacro template."""
    root, xacro_tags = read_xml(path)
    try:
        description = _parse_robot(root, path)
    except KeyError as error:
        if xacro_tags:
            raise make_xacro_error(path) from None
        raise InputError(f"{path}: an element lacks {error}. Add it.") from None
    except ValueError as error:
        if xacro_tags or re.search(r"\$[{(]", str(error)):
            raise make_xacro_error(path) from None
        raise InputError(f"{path}: {error}") from None
    if not xacro_tags:
        return description
    note = f"{path} has the xacro tag(s) {format_list(xacro_tags)}, which were ignored. If they add parts, expand it."
    return replace(description, notes=(note,))


def parse_collisions(root: Element, path: Path) -> dict[str, list[Visual]]:
    """Return the <collision> geometry by link, for the <robot> element of ``path``. Malformed links are omitted."""
    collisions = {}
    for link in root.iterfind("link"):
        with suppress(LookupError, ValueError):
            collisions[link.get("name")] = [_parse_visual(element, {}, path) for element in link.iterfind("collision")]
    return collisions


def _parse_robot(root: Element, path: Path) -> RobotDescription:
    materials = {}
    # A top-level material overrides one of the same name that is defined inside a link.
    for material in (*root.iterfind("link/visual/material"), *root.iterfind("material")):
        if material.get("name") and _has_appearance(material):
            materials[material.get("name")] = material
    links = {}
    for link in root.iterfind("link"):
        visuals = [visual for visual in link.iterfind("visual") if visual.find("geometry/*") is not None]
        links[link.attrib["name"]] = tuple(_parse_visual(visual, materials, path) for visual in visuals)
    joints = tuple(_parse_joint(joint) for joint in root.iterfind("joint"))
    for joint in joints:
        if joint.parent.lower() == "world":  # Simulators define this link implicitly.
            links.setdefault(joint.parent, ())
    description = RobotDescription(links, joints)
    _check_references(description)
    check_tree(description)
    return description


def _parse_floats(element: Element | None, attribute: str, count: int, default: Floats | None = None) -> Floats:
    """Parse ``count`` values from an attribute. Raises ``KeyError`` if it is missing and there is no ``default``."""
    text = None if element is None else element.get(attribute)
    if not text:
        if default is None:
            raise KeyError(attribute)
        return default
    try:
        values = tuple(map(float, text.split()))
    except ValueError:
        values = ()
    if attribute == "scale" and len(values) == 1:
        values *= 3
    if len(values) != count or any(map(math.isnan, values)):
        raise ValueError(f'{attribute}="{text}" must be {count} number(s), separated by spaces, with decimal points.')
    return values


def _parse_origin(element: Element) -> Pose:
    origin = element.find("origin")
    return _parse_floats(origin, "xyz", 3, IDENTITY_POSE[:3]) + _parse_floats(origin, "rpy", 3, IDENTITY_POSE[3:])


def _parse_visual(element: Element, materials: dict[str, Element], urdf: Path) -> Visual:
    geometry = element.findall("geometry/*")[0]
    size: Floats = ()
    if geometry.tag == "mesh":
        size = _parse_floats(geometry, "scale", 3, (1.0, 1.0, 1.0))
    elif geometry.tag in _PRIMITIVE_ATTRIBUTES:
        for attribute, count in _PRIMITIVE_ATTRIBUTES[geometry.tag].items():
            size += _parse_floats(geometry, attribute, count)
    else:
        raise make_unknown_name_error("geometry", geometry.tag, ["mesh", *_PRIMITIVE_ATTRIBUTES])
    material = element.find("material")
    if material is not None and not _has_appearance(material):
        material = materials.get(material.get("name"))
    texture = None if material is None else material.find("texture")
    return Visual(
        origin=_parse_origin(element),
        shape=geometry.tag,
        size=size,
        colour=None if material is None else _parse_colour(material.find("color")),
        filename=geometry.attrib["filename"] if geometry.tag == "mesh" else "",
        urdf=urdf,
        texture="" if texture is None else texture.get("filename", ""),
    )


def _has_appearance(material: Element) -> bool:
    return material.find("color") is not None or material.find("texture") is not None


def _parse_colour(element: Element | None) -> Floats | None:
    """Return RGB in [0, 1]. The alpha value is optional, and values in [0, 255] are rescaled."""
    if element is None:
        return None
    channel_count = 3 if len(element.get("rgba", "").split()) == 3 else 4
    rgba = _parse_floats(element, "rgba", channel_count, ())
    if rgba in ((), (0, 0, 0, 0)):  # Exporters write zeros for an unset material.
        return None
    rgb = rgba[:3]
    return tuple(value / 255 for value in rgb) if max(rgb) > 2 else rgb


def _parse_joint(element: Element) -> Joint:
    name = element.attrib["name"]
    joint_type = element.attrib["type"]
    if joint_type not in _JOINT_KINDS:
        raise make_unknown_name_error("joint type", joint_type, _JOINT_KINDS)
    links = {child.tag: child.attrib["link"] for child in element if child.tag in ("parent", "child")}
    joint = Joint(name, _JOINT_KINDS[joint_type], links["parent"], links["child"], _parse_origin(element))
    if joint.kind == "fixed":
        return joint
    axis = _parse_floats(element.find("axis"), "xyz", 3, joint.axis)
    norm = math.hypot(*axis)
    if not norm:
        raise ValueError(f"the axis of joint '{name}' is zero. Specify a direction.")
    joint = replace(joint, axis=tuple(value / norm for value in axis))
    (lower,) = _parse_floats(element.find("limit"), "lower", 1, (0.0,))
    (upper,) = _parse_floats(element.find("limit"), "upper", 1, (0.0,))
    if joint_type != "continuous" and lower < upper:
        joint = replace(joint, lower=lower, upper=upper)
    if (mimic := element.find("mimic")) is not None:
        (multiplier,) = _parse_floats(mimic, "multiplier", 1, (1.0,))
        (offset,) = _parse_floats(mimic, "offset", 1, (0.0,))
        joint = replace(joint, leader=mimic.attrib["joint"], multiplier=multiplier, offset=offset)
    return joint


def _check_references(description: RobotDescription) -> None:
    """Check that each joint's links and mimicked joint exist, and that the mimic relations have no cycle."""
    joints = {joint.name: joint for joint in description.joints}
    for joint in description.joints:
        for link in (joint.parent, joint.child):
            if link not in description.links:
                raise make_unknown_name_error("link", link, description.links, f"joint '{joint.name}'")
        visited = [joint.name]
        while (leader := joints[visited[-1]].leader) is not None:
            if leader not in joints or leader in visited:
                location = f"joint '{visited[-1]}'"
                raise make_unknown_name_error("joint to mimic", leader, joints.keys() - visited, location)
            visited.append(leader)


def check_tree(description: RobotDescription) -> None:
    """Raise ``ValueError`` unless the links form one tree, and the joint names are unique."""
    roots = description.roots
    joints = description.joints
    has_unique_names = len({joint.name for joint in joints}) == len(joints)
    is_tree = (
        len(roots) == 1
        and len(joints) == len(description.links) - 1
        and all(description.get_joint_path(joint.child)[0].parent == roots[0] for joint in joints)
    )
    if not (is_tree and has_unique_names):
        raise ValueError(
            f"the links must form one tree, with a unique name for each joint (root links: {format_list(roots)})."
        )
