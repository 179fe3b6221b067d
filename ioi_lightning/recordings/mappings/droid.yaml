# DROID's measured joints, on a Panda with a Robotiq gripper, whose signal is 0 when open.
robot:
  - {urdf: panda, without: panda_hand}
  - {urdf: robotiq_2f85, parent: panda_link8, prefix: panda_}
actions:
  - {read: observation.state.joint_position, joints: panda_joint1..7, units: radians, exact: true}
  - {read: observation.state.gripper_position, joints: panda_finger_joint1, span: [0, 1], onto: [0.04, 0], exact: true}
