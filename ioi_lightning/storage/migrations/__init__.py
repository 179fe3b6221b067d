"""Migrations of stored data from earlier format versions. Release 0.2.0 wrote version 1, and 0.3.0 version 2."""
