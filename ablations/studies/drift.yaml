# This study evaluates single chunks. Run 'ioi rollout' on each model to measure its autoregressive drift.
title: noised history and memory
preset: cpu-long
set: {trainer.max_steps: 3000, metrics.test: [psnr, object_iou]}
arms: [mkai_anchored]
axes:
  data.memory: [0, 1]
  model.history_noise: [0, 0.3]
