"""Benchmarks of ioi-lightning against reference libraries. Run ``python -m benchmarks`` on an idle machine."""
