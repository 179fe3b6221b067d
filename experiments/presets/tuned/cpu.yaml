# The best learning rate of each scheme in the 'tuning' search, by validation PSNR after 700 steps.
additive: {model.lr: 0.01}
concat: {model.lr: 0.04}
cross_attention: {model.lr: 0.005}
adaln: {model.lr: 0.02}
side_joints: {model.lr: 0.02}
channels: {model.lr: 0.04}
mkai: {model.lr: 0.01}
perspective: {model.lr: 0.01}
