"""The bundled metrics, one per module. Planning imports them, so they defer slow imports until ``build``."""
