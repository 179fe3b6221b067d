# SO-101 recorded by LeRobot 0.4.4 or later: degrees from the middle of each range.
robot: so101
actions:
  - read: [observation.state/shoulder_pan.pos, observation.state/shoulder_lift.pos, observation.state/elbow_flex.pos,
           observation.state/wrist_flex.pos, observation.state/wrist_roll.pos]
    joints: [shoulder_pan, shoulder_lift, elbow_flex, wrist_flex, wrist_roll]
    units: degrees
  - {read: observation.state/gripper.pos, joints: gripper, span: [0, 100]}
