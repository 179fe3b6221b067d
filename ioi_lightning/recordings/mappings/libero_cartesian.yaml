# LIBERO in LeRobot's format, whose state has no arm joints. The solved elbow position may differ from the recorded one.
robot: panda
actions:
  - read: "observation.state[0:6]"
    link: panda_hand
    units: metres
    rotation: axis_angle
    tool: {xyz: [0, 0, 0.0965]}  # robosuite's grip site
    start: [0, -0.161, 0, -2.4446, 0, 2.2268, 0.7854]
    # The robot's base on the floor, in the living room, at the kitchen table or the plain one, and in the study.
    bases: [[-0.6, 0, 0], [-0.51, 0, 0.42], [-0.66, 0, 0.912], [-0.75, 0, 0.912]]
    tolerance: [0.005, 0.05]  # MuJoCo's joint limits are soft.
  - {read: "observation.state[6]", joints: panda_finger_joint1, units: metres}
