# Trains one arm that also learns object dynamics and autoregressive rollouts. Takes about an hour on one CPU core.
extends: cpu
data:
  future: 4
  memory: 1
  clip_stride: 2
  validation_clips: 96
  test_clips: 256
  sim:
    tasks: [push_cube, press_button, lift_cube, place_cube, stack_cubes]
    episodes: 3000
    frames: 41
    close_up: true
    textured: false
    fixed_colours: true
    # Policy evaluation requires training data with failures, especially near misses.
    fumble_rate: 0.8
    fumble_cm: [0, 5]
    fumble_degrees: 40
  render: {views: [top]}
  split: {validation: 0.03, test: 0.05}
backbone:
  # Objects are small and saturated while the robot is large and gray, so the chroma weight emphasizes objects.
  small:
    {codec_frames: 2, codec_channels: 64, codec_chroma: 4, shift: 40, codec_steps: 0, restorer_steps: 0, bundled: false}
model: {lr: 0.006, muon_rows: 0, lora_rank: 128, train_shift: 40, history_noise: 0.3}
metrics:
  validation: [psnr, object_iou]
trainer: {max_steps: 26000, val_check_interval: 6500, checkpoint_every: 500}
