title: Table 5 at equal parameters and equal training compute
arms: [additive, concat, cross_attention, adaln, mkai]
baseline: mkai
equal: [parameters, compute]
