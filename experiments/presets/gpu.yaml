# For about two days on one 24 GB GPU: the paper's backbone and clip size, with 1/160 of its training clips.
extends: paper
data:
  clip_stride: 48
  batch_size: 8
  validation_clips: 16
  test_clips: 256
backbone:
  adaptation: {steps: 1000}
model:
  lr: 1.0e-4
  warmup_steps: 100
  sample_steps: 20
metrics:
  batch_size: 4
trainer:
  max_steps: 2500
  val_check_interval: 1250
  checkpoint_every: 250
