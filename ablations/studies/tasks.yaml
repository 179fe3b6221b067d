title: Experiment 1, unseen episodes of the training tasks
arms: [none, cross_attention, adaln, mkai]
baseline: adaln
