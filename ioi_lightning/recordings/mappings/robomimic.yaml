# robomimic's tasks with one Panda.
robot: panda
actions:
  - {read: obs/robot0_joint_pos, joints: panda_joint1..7, units: radians}
  - {read: "obs/robot0_gripper_qpos[0]", joints: panda_finger_joint1, units: metres}
