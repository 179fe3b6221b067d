"""Explicit extrinsics, the paper's upper bound: MKAI on one render through the calibrated recording camera."""

from .mkai import MKAI


class Perspective(MKAI):
    """MKAI on the calibrated camera's view."""

    requires = ("perspective",)
