"""Teleoperation of a trained model from a web page (``ioi play``)."""
