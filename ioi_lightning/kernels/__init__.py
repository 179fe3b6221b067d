"""Faster CPU implementations of transformer operations. Each falls back to torch on other devices."""
