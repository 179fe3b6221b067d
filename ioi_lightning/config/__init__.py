"""Typed settings, and the YAML files that hold them."""
