# A minimal configuration for smoke tests. Its scores are not meaningful.
extends: cpu
data:
  size: [32, 32]
  auto: []
  moving_clips: false
  batch_size: 4
  validation_clips: 2
  test_clips: 8
  clip_stride: 8
  sim: {episodes: 16}
  split: {test: 0.2}
backbone:
  small:
    {layers: 2, heads: 2, head_size: 16, ffn_width: 64, codec_channels: 16, codec_chroma: 1, shift: 12, steps: 20,
     codec_steps: 0, restorer_steps: 0, bundled: false}
  adaptation: {steps: 2, rank: 2}
model: {warmup_steps: 2, sample_steps: 2, train_shift: 12, sample_shift: null, muon_rows: 0}
trainer: {max_steps: 12, val_check_interval: 6, checkpoint_every: 4}
