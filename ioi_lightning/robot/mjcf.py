"""Converts the kinematic tree of an MJCF file, as MuJoCo compiles it, to links with one joint each."""

import math
from dataclasses import replace
from pathlib import Path

import mujoco
import numpy as np
from scipy.spatial.transform import RigidTransform, Rotation

from ioi_lightning.errors import InputError, format_list
from ioi_lightning.robot.mjcf_geoms import convert_geoms, get_local_transform
from ioi_lightning.robot.urdf import Joint, RobotDescription, Visual, check_tree, matrix_to_pose

_JOINT_KINDS = {int(mujoco.mjtJoint.mjJNT_HINGE): "revolute", int(mujoco.mjtJoint.mjJNT_SLIDE): "prismatic"}


def read_mjcf(path: Path) -> RobotDescription:
    """Compile the MJCF file at ``path``. The joint values of the result equal MuJoCo's ``qpos``."""
    try:
        model = mujoco.MjModel.from_xml_path(str(path))
    except (ValueError, mujoco.FatalError) as error:
        raise InputError(f"{path}: MuJoCo cannot compile it. {' '.join(str(error).split())}") from None
    object_ids = _find_scene_objects(model)
    couplings = _find_couplings(model, path)
    links: dict[str, tuple[Visual, ...]] = {}
    joints: list[Joint] = []
    for body_id in range(model.nbody):
        if model.body_rootid[body_id] in object_ids:
            continue
        if body_id:
            joints += _convert_body_joints(model, body_id)
            links |= {joint.child: () for joint in joints if joint.child not in links}
        links[_get_body_name(model, body_id)] = convert_geoms(model, body_id, path)
    joints = [replace(joint, **couplings.get(joint.name, {})) for joint in joints]
    notes = [f"{path}: {note}" for note in _list_notes(model, object_ids)]
    description = RobotDescription(links, tuple(joints), tuple(notes))
    try:
        check_tree(description)
    except ValueError as error:
        raise InputError(f"{path}: {error} Name every body and joint.") from None
    return description


def _get_body_name(model: mujoco.MjModel, body_id: int) -> str:
    return model.body(body_id).name or f"body_{body_id}"


def _get_joint_name(model: mujoco.MjModel, joint_id: int) -> str:
    return model.joint(joint_id).name or f"joint_{joint_id}"


def _find_scene_objects(model: mujoco.MjModel) -> set[int]:
    """Return the ids of the free and mocap bodies without articulation, unless the model has no articulation at all."""
    is_free = model.jnt_type == mujoco.mjtJoint.mjJNT_FREE
    articulated_ids = set(model.body_rootid[model.jnt_bodyid[~is_free]].tolist())
    floating_ids = {*model.jnt_bodyid[is_free].tolist(), *np.flatnonzero(model.body_mocapid >= 0).tolist()}
    return floating_ids - articulated_ids if articulated_ids else set()


def _convert_body_joints(model: mujoco.MjModel, body_id: int) -> list[Joint]:
    """Return the chain of joints from the body's parent to the body.

    A link's frame is that of its joint, so each MuJoCo joint gets a link at its anchor. The last of these is the body
    itself, unless the anchor is away from the body's origin.
    """
    body_name = _get_body_name(model, body_id)
    parent = _get_body_name(model, model.body_parentid[body_id])
    parent_from_body = get_local_transform(model.body(body_id))
    chain = []
    for joint_id in np.flatnonzero(model.jnt_bodyid == body_id).tolist():
        for joint, body_from_anchor, zero_offset in _list_axes(model, joint_id):
            origin = matrix_to_pose((parent_from_body * body_from_anchor * zero_offset).as_matrix())
            chain.append(replace(joint, parent=parent, origin=origin))
            parent = joint.child
            parent_from_body = body_from_anchor.inv()
    if chain and not parent_from_body.translation.any():
        return [*chain[:-1], replace(chain[-1], child=body_name)]
    origin = matrix_to_pose(parent_from_body.as_matrix())
    return [*chain, Joint(f"{body_name}_fixed", "fixed", parent, body_name, origin)]


def _list_axes(model: mujoco.MjModel, joint_id: int) -> list[tuple[Joint, RigidTransform, RigidTransform]]:
    """Return each axis of a MuJoCo joint: a ``Joint`` without parent, its anchor, and its displacement at qpos = 0."""
    source = model.joint(joint_id)
    name = _get_joint_name(model, joint_id)
    anchor = RigidTransform.from_translation(source.pos)
    identity = RigidTransform.identity()
    if source.type == mujoco.mjtJoint.mjJNT_FREE:
        return []
    if source.type == mujoco.mjtJoint.mjJNT_BALL:
        return [
            (Joint(f"{name}_{label}", "revolute", "", f"{name}_{label}_anchor", axis=tuple(axis)), anchor, identity)
            for label, axis in zip("xyz", np.eye(3).tolist())
        ]
    lower, upper = source.range.tolist() if source.limited else (-math.inf, math.inf)
    kind = _JOINT_KINDS[source.type.item()]
    joint = Joint(name, kind, "", f"{name}_anchor", axis=tuple(source.axis.tolist()), lower=lower, upper=upper)
    displacement = -source.qpos0 * source.axis  # The file shows the joint at qpos = ref.
    if kind == "prismatic":
        return [(joint, identity, RigidTransform.from_translation(displacement))]
    return [(joint, anchor, RigidTransform.from_rotation(Rotation.from_rotvec(displacement)))]


def _get_equality_name(model: mujoco.MjModel, equality_id: int) -> str:
    kind = mujoco.mjtEq(model.eq_type[equality_id]).name.removeprefix("mjEQ_").lower()
    return f"<{kind}> {model.equality(equality_id).name or equality_id}"


def _find_couplings(model: mujoco.MjModel, path: Path) -> dict[str, dict]:
    """Return the mimic fields of ``Joint`` for each joint that an equality constraint determines, by joint name.

    In each group of coupled joints, the independent one is the first that has an actuator, or else the first.
    """
    relations: dict[int, list[tuple[int, float, float]]] = {joint_id: [] for joint_id in range(model.njnt)}
    for equality_id in np.flatnonzero((model.eq_type == mujoco.mjtEq.mjEQ_JOINT) & model.eq_active0).tolist():
        first, second = model.eq_obj1id[equality_id].item(), model.eq_obj2id[equality_id].item()
        constant, slope, *higher_order = model.eq_data[equality_id, :5].tolist()
        if second < 0 or not slope or any(higher_order):
            raise InputError(
                f"{path}: the equality constraint {_get_equality_name(model, equality_id)} is not a linear coupling "
                f'of two joints. Set active="false" on it, and drive or hold {_get_joint_name(model, first)} in the '
                "mapping."
            )
        offset = model.joint(first).qpos0.item() + constant - slope * model.joint(second).qpos0.item()
        relations[second].append((first, slope, offset))
        relations[first].append((second, 1 / slope, -offset / slope))

    actuated_ids = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT, 0]
    couplings = {}
    visited = set()
    for root_id in sorted(relations, key=lambda joint_id: joint_id not in actuated_ids):
        group = [] if root_id in visited else [root_id]
        for leader_id in group:
            for joint_id, multiplier, offset in relations[leader_id]:
                if joint_id not in group:
                    group.append(joint_id)
                    fields = {"leader": _get_joint_name(model, leader_id), "multiplier": multiplier, "offset": offset}
                    couplings[_get_joint_name(model, joint_id)] = fields
        visited.update(group)
    return couplings


def _list_notes(model: mujoco.MjModel, object_ids: set[int]) -> list[str]:
    """Describe the elements of ``model`` that the robot omits."""
    free_ids = set(model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE].tolist()) - object_ids
    equality_ids = np.flatnonzero((model.eq_type != mujoco.mjtEq.mjEQ_JOINT) & model.eq_active0).tolist()
    notes = []
    if object_ids:
        names = format_list(_get_body_name(model, body_id) for body_id in sorted(object_ids))
        notes.append(f"the free or mocap bodies {names} are scene objects, and are omitted.")
    if free_ids:
        names = format_list(_get_body_name(model, body_id) for body_id in sorted(free_ids))
        notes.append(f"the free joint of {names} is fixed at its initial pose.")
    if equality_ids:
        names = format_list(_get_equality_name(model, equality_id) for equality_id in equality_ids)
        notes.append(f"the equality constraints {names} are not solved. Drive each joint that they couple.")
    if model.nflex or model.nskin:
        notes.append("its <flex> and <skin> elements are not drawn.")
    return notes
