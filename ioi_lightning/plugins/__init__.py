"""Finds, loads and identifies plug-ins: schemes, controls, metrics and readers, whether bundled or a user's."""
