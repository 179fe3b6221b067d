title: a backbone pretrained without history conditioning, with and without adaptation
set:
  data.size: 32
  data.sim.episodes: 100
  # With a moving camera, only the history frames determine the viewpoint.
  data.sim.moving_camera: true
  # Flat colors and a linear autoencoder, because this backbone is trained from scratch in under a minute.
  data.sim.textured: false
  backbone.small:
    {history: false, layers: 2, head_size: 48, ffn_width: 192, steps: 400, shift: 12, codec_channels: 64, codec_chroma: 1,
     codec_steps: 0, restorer_steps: 0}
  model: {lr: 0.015, muon_rows: 0, train_shift: 12, sample_shift: 12}
  backbone.adaptation.lr: 0.003
  trainer: {max_steps: 200, val_check_interval: 200}
  metrics: {test: [psnr, action_gain], validation: [psnr]}
arms: [none, additive, mkai]
axes:
  backbone.adaptation.steps: [0, 400]
baseline: additive
