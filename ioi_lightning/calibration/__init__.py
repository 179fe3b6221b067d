"""Markerless calibration of cameras, joint offsets and lag from video of a moving robot."""
