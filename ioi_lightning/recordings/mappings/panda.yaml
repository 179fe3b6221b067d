# A Panda whose signals are named like its joints, in radians and metres.
robot: panda
actions:
  - {joints: panda_joint1..7, units: radians}
  - {joints: panda_finger_joint1, units: metres}
