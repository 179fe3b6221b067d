# For two CPU cores: simulated episodes and the bundled small backbone.
data:
  sim: {textured: true}
  # These two settings apply only to recorded data.
  auto: [size, frame_stride, clip_stride]
  moving_clips: true
backbone:
  # For other data or clip sizes, the bundled backbone is first fine-tuned for these numbers of steps.
  small: {bundled: true, codec_channels: 96, codec_chroma: 3, codec_steps: 600, shift: 4, steps: 1000, restorer_steps: 600}
  # Applies only to a backbone that was not trained on clean history, as with backbone.small.history=false.
  adaptation: {steps: 600}
model:
  optimizer: muon
  muon_rows: 32
  lr: 0.015
  sample_steps: 4
  # A four-step sampler evaluates only high noise levels, so training concentrates on those.
  train_shift: 40
  sample_shift: 40
trainer:
  max_steps: 640
  val_check_interval: 160
