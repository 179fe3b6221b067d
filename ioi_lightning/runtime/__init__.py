"""Process-level services: threads, progress, notes, devices and reading users' files."""
