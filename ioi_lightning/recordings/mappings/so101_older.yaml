# SO-100 or SO-101 recorded by LeRobot until mid-2025: degrees from the fully extended pose, in columns named main_*.
# Each robot's zero offsets were set manually, and the signs of its roll and gripper may differ. Fit them with 'ioi calibrate'.
robot: so101
actions:
  - read: observation.state[0:5]
    joints: [shoulder_pan, shoulder_lift, elbow_flex, wrist_flex, wrist_roll]
    units: degrees
    scale: [1, -1, 1, 1, -1]
    offset: [0, 1.5708, -1.5708, 0, 0]
  - {read: "observation.state[5]", joints: gripper, span: [0, 100]}
