title: Experiment 2, unseen tasks
set:
  # Each recombines skills that the other six tasks teach: pushing, grasping and putting down.
  data.split.test_tasks: [push_together, stack_cubes]
arms: [none, cross_attention, adaln, mkai]
baseline: adaln
