"""The unconditioned baseline: the backbone receives no actions."""

from ioi_lightning.conditioner import Conditioner


class NoActions(Conditioner):
    """Leave the backbone's computation unchanged."""
