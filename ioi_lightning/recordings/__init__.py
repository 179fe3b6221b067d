"""Reads recorded datasets as episodes: file formats, mappings from signals to joints, and validation."""
