title: three orthographic views against a calibrated camera
arms: [none, mkai, perspective]
baseline: mkai
