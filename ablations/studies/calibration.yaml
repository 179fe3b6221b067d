title: sensitivity to calibration error
arms: [mkai, perspective]
axes:
  data.sim.moving_camera: [false, true]
  # Rotation error in degrees and translation error in centimeters, applied in training and in testing.
  data.render.calibration_error: [[0, 0], [3, 3], [8, 8]]
