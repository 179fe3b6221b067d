title: one, two or three views
arms:
  - {name: mkai}
  - {name: front_and_side, scheme: mkai, set: {data.render.views: [front, side]}}
  - {name: front, scheme: mkai, set: {data.render.views: [front]}}
