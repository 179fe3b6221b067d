title: every arm at toy size
preset: smoke
arms: [none, additive, concat, cross_attention, adaln, mkai, perspective]
search: {trials: 4}
