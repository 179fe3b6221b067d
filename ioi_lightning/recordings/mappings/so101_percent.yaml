# SO-101 recorded as -100 to 100 over each range. The URDF's limits approximate the robot's own calibration.
robot: so101
actions:
  - read: [observation.state/shoulder_pan.pos, observation.state/shoulder_lift.pos, observation.state/elbow_flex.pos,
           observation.state/wrist_flex.pos, observation.state/wrist_roll.pos]
    joints: [shoulder_pan, shoulder_lift, elbow_flex, wrist_flex, wrist_roll]
    span: [-100, 100]
  - {read: observation.state/gripper.pos, joints: gripper, span: [0, 100]}
