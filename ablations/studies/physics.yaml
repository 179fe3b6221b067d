title: do objects move?
preset: cpu-long
arms: [mkai_anchored, none]
baseline: none
