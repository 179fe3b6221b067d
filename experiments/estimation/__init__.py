"""Estimate or measure the FLOPs, memory, time and disk space of a run before it trains."""
