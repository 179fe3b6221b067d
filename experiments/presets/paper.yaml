# The paper's setup. The paper specifies only the optimizer, batch size, step count and uniform flow times.
data:
  # RoboTwin's asset directory for its dual-arm robot, relative to the working directory.
  mapping: RoboTwin/assets/embodiments/aloha-agilex
  size: [256, 320]
  history: 1
  future: 16
  clip_stride: 16
  # A frame that equals its prediction scores 100 dB, so pauses would dominate the mean PSNR.
  moving_clips: true
  batch_size: 32
  validation_clips: 64
  test_clips: 2048
  split: {validation: 0.02, test: 0.2}
  render: {max_faces: 6000}
backbone:
  pretrained: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  # Wan 2.1 T2V was not trained on clean history. Adaptation is skipped for a backbone that was, such as Wan 2.2 TI2V.
  adaptation: {steps: 4000}
model:
  optimizer: adamw
  lr: 5.0e-5
  warmup_steps: 2000
  train_shift: 1
  gradient_checkpointing: auto
  compile: true
  solver: unipc
  sample_steps: 30
metrics:
  test: [psnr, ssim, lpips, fvd_i3d, fvd_vjepa2, action_gain]
trainer:
  accelerator: cuda
  max_steps: 100000
  val_check_interval: 5000
  checkpoint_every: 500
