# LIBERO's measured joints. Its "actions" are controller inputs, which do not give the arm's pose.
robot: panda
actions:
  - {read: obs/joint_states, joints: panda_joint1..7, units: radians}
  - {read: "obs/gripper_states[0]", joints: panda_finger_joint1, units: metres}
