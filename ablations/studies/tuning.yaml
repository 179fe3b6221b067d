title: each scheme's learning rate
# 'ioi search tuning' finds the learning rates that the preset cpu assigns to the bundled schemes.
set:
  data.validation_clips: 64
  trainer.val_check_interval: 100000
arms: [additive, concat, cross_attention, adaln, side_joints, channels, mkai, perspective]
baseline: adaln
search:
  trials: 4
  pruner: none
  space:
    model.lr: [0.005, 0.01, 0.02, 0.04]
  # These schemes' best values lie at the edge of the shared space, so theirs is shifted, with as many trials.
  arm_spaces:
    cross_attention: {model.lr: [0.00125, 0.0025, 0.005, 0.01]}
    concat: {model.lr: [0.02, 0.04, 0.08, 0.16]}
    channels: {model.lr: [0.02, 0.04, 0.08, 0.16]}
