"""The built-in controls, one per file."""
