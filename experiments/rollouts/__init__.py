"""Autoregressive rollouts of a trained model (``ioi rollout``): their inputs, videos, errors and dataset export."""
