# Pre-trains the bundled backbone: ioi pretrain --preset bundle --out DIR
extends: cpu
data:
  clip_stride: 2
  sim:
    # Disjoint from the episodes of every study, and without the two tasks that the ood study holds out.
    first_episode: 1000000
    episodes: 2400
    tasks: [push_cube, topple_pillar, press_button, lift_cube, place_cube, unstack_cubes]
  split: {validation: 0.01, test: 0.01}
backbone:
  small: {bundled: false, codec_steps: 9000, steps: 24000, restorer_steps: 16000}
