"""Optimizers, the learning rate schedule, and the exponential moving average of the weights."""
