"""MuJoCo simulation of the Panda's URDF in contact with a scene's objects."""

from collections.abc import Sequence
from functools import cache
from xml.etree import ElementTree

import mujoco
import numpy as np

from ioi_lightning.robot.bundled import find_urdf, get_example_robots_directory
from ioi_lightning.robot.robot import Robot
from ioi_lightning.sim.tasks import BUTTON_TRAVEL, FRAME_SECONDS, SceneObject

_TIMESTEP = 0.004
_CONTROL_STEPS_PER_FRAME = 6
_SERVO_TIME_CONSTANT = 0.03
"""The servos' damping divided by their stiffness, in seconds. The targets lead by this time to cancel the lag."""
_COLLISION_LINKS = ("panda_hand", "panda_leftfinger", "panda_rightfinger")
_FRICTION = [0.4, 0.005, 0.0001]


class PhysicsWorld:
    """A position-controlled Panda at a table with ``objects``.

    ``initial_joints`` and each command have shape (8,): the absolute positions of the seven arm joints and one finger.
    """

    def __init__(self, robot: Robot, objects: Sequence[SceneObject], initial_joints: np.ndarray) -> None:
        self._model = _compile_model(objects)
        self._data = mujoco.MjData(self._model)
        body_names = [*robot.link_names, *(f"object{index}" for index in range(len(objects)))]
        self._body_ids = [self._model.body(name).id for name in body_names]
        self._link_count = len(robot.link_names)
        self._target = np.append(initial_joints, initial_joints[-1])
        self._data.qpos[:9] = self._target
        self._data.ctrl[:] = self._target

    def step(self, command: np.ndarray) -> None:
        """Simulate one frame while the servo targets ramp to ``command``. Without contact, the joints reach it."""
        target = np.append(command, command[-1])
        fractions = (np.arange(_CONTROL_STEPS_PER_FRAME)[:, None] + 0.5) / _CONTROL_STEPS_PER_FRAME
        fractions += _SERVO_TIME_CONSTANT / FRAME_SECONDS
        substep_count = round(FRAME_SECONDS / _CONTROL_STEPS_PER_FRAME / _TIMESTEP)
        for control in self._target + fractions * (target - self._target):
            self._data.ctrl[:] = control
            mujoco.mj_step(self._model, self._data, substep_count)
        self._target = target

    def execute_commands(self, commands: np.ndarray) -> np.ndarray:
        """Step through ``commands`` (T, 8), and return the poses (T, links + objects, 4, 4) after each one."""
        poses = []
        for command in commands:
            self.step(command)
            poses.append(self.get_part_poses())
        return np.array(poses)

    def get_object_positions(self) -> np.ndarray:
        """Return the current world positions (objects, 3)."""
        return self.get_part_poses()[self._link_count :, :3, 3]

    def get_part_poses(self) -> np.ndarray:
        """Return the current ``world_from_part`` (links + objects, 4, 4)."""
        mujoco.mj_kinematics(self._model, self._data)
        poses = np.tile(np.eye(4), (len(self._body_ids), 1, 1))
        poses[:, :3, :3] = self._data.xmat[self._body_ids].reshape(-1, 3, 3)
        poses[:, :3, 3] = self._data.xpos[self._body_ids]
        return poses


@cache
def _load_panda_xml() -> str:
    """Return the Panda's URDF without visuals, and with collision geometry only on ``_COLLISION_LINKS``."""
    root = ElementTree.parse(find_urdf("panda")).getroot()
    for link in root.findall("link"):
        unused = link.findall("visual")
        if link.get("name") not in _COLLISION_LINKS:
            unused += link.findall("collision")
        for element in unused:
            link.remove(element)
    for joint in root.findall("joint"):
        for element in joint.findall("mimic") + joint.findall("dynamics"):
            joint.remove(element)
    for mesh in root.iter("mesh"):
        mesh.set("filename", str(get_example_robots_directory() / mesh.attrib["filename"].partition("/robots/")[2]))
    ElementTree.SubElement(ElementTree.SubElement(root, "mujoco"), "compiler", fusestatic="false", strippath="false")
    return ElementTree.tostring(root, encoding="unicode")


def _compile_model(objects: Sequence[SceneObject]) -> mujoco.MjModel:
    spec = mujoco.MjSpec.from_string(_load_panda_xml())
    spec.option.timestep = _TIMESTEP
    spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
    spec.option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
    spec.option.impratio = 10
    spec.option.noslip_iterations = 3  # Prevents grasped cubes from slipping.
    _configure_robot(spec)
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[2, 2, 1], friction=_FRICTION)
    for index, scene_object in enumerate(objects):
        _add_object(spec, f"object{index}", scene_object)
    return spec.compile()


def _configure_robot(spec: mujoco.MjSpec) -> None:
    for body in spec.bodies:
        body.gravcomp = 1
    for geom in spec.geoms:
        geom.contype = 0  # Disables self-collision.
        geom.conaffinity = 1
        geom.friction[0] = 0.8
        geom.condim = 4
    for index, joint in enumerate(spec.joints):
        is_proximal = index < 4
        joint.armature = 0.6 if is_proximal else 0.2
        # With a higher gain, the wrist motors chatter at their torque limit and the gripper drops cubes.
        stiffness = 3000 if is_proximal else 800
        servo = spec.add_actuator(target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
        servo.set_to_position(kp=stiffness, kv=stiffness * _SERVO_TIME_CONSTANT)
    coupling = spec.add_equality(type=mujoco.mjtEq.mjEQ_JOINT, name1="panda_finger_joint1", name2="panda_finger_joint2")
    coupling.data[:5] = 0, 1, 0, 0, 0


def _add_object(spec: mujoco.MjSpec, name: str, scene_object: SceneObject) -> None:
    quaternion = [np.cos(scene_object.yaw / 2), 0, 0, np.sin(scene_object.yaw / 2)]
    body = spec.worldbody.add_body(name=name, pos=scene_object.position, quat=quaternion)
    if scene_object.kind == "pad":
        return
    body.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=scene_object.half_size, mass=0.1, friction=_FRICTION)
    if scene_object.kind == "box":
        body.add_freejoint()
    else:
        body.gravcomp = 1
        body.add_joint(type=mujoco.mjtJoint.mjJNT_SLIDE, axis=[0, 0, -1], range=[0, BUTTON_TRAVEL], damping=20)
        spec.add_exclude(bodyname1="world", bodyname2=body.name)
