title: control signal against injection method
# Each signal is added to the frozen tokens, or passes through MKAI's side branch.
arms:
  - {name: joints_added, scheme: additive}
  - {name: joints_branch, scheme: side_joints}
  - {name: hand_pose_added, scheme: additive, set: {conditioner.controls: hand_pose}}
  - {name: hand_pose_branch, scheme: side_joints, set: {conditioner.controls: hand_pose}}
  - {name: triview_added, scheme: channels, set: {conditioner.controls: triview}}
  - {name: triview_branch, scheme: mkai}
  - {name: perspective_added, scheme: channels}
  - {name: perspective_branch, scheme: perspective}
baseline: triview_branch
