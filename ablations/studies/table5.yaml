title: how actions enter the model
arms: [none, additive, concat, cross_attention, adaln, mkai]
baseline: adaln
