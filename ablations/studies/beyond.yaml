title: uncalibrated schemes against a calibrated camera
arms:
  - adaln
  - mkai
  - mkai_plus
  - perspective
  - {name: perspective_3deg_3cm, scheme: perspective, set: {data.render.calibration_error: [3, 3]}}
axes:
  data.sim.moving_camera: [false, true]
baseline: mkai
