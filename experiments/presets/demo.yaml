# Trains the bundled demo model: ioi fit --preset demo --out DIR
extends: cpu
scheme: hand_window
data:
  future: 4
  memory: 1
  contact_repeats: 4
  validation_clips: 96
  test_clips: 256
  sim:
    tasks: [push_cube, press_button, lift_cube, place_cube, stack_cubes]
    episodes: 6000
    frames: 41
    close_up: true
    fixed_colours: true
    # Policy evaluation requires realistic failures: small and large errors, at any step. Every episode is perturbed,
    # or the model would learn that any smooth, well-timed trajectory succeeds regardless of the cube's position.
    fumble_rate: 1
    fumble_cm: [0, 4]
    fumble_degrees: 45
    wobble_cm: 6
  split: {validation: 0.01, test: 0.01}
backbone:
  small: {steps: 0}
model: {lr: 0.002, lora_rank: 96, history_noise: 0.3, polish_steps: 2000}
metrics:
  validation: [psnr, object_iou]
trainer: {max_steps: 11000, val_check_interval: 11000, checkpoint_every: 1000}
