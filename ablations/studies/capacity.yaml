title: geometry or parameters?
arms: [adaln, side_joints, mkai]
baseline: side_joints
