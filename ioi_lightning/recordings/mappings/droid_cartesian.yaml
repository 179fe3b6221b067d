# DROID's flange poses, for copies that lack the joints. The solved elbow position may differ from the recorded one.
robot:
  - {urdf: panda, without: panda_hand}
  - {urdf: robotiq_2f85, parent: panda_link8, prefix: panda_}
actions:
  - read: observation.state.cartesian_position
    link: panda_link8
    units: metres
    rotation: fixed_xyz
    start: [0, -0.63, 0, -2.51, 0, 1.88, 0]
  - {read: observation.state.gripper_position, joints: panda_finger_joint1, span: [0, 1], onto: [0.04, 0], exact: true}
