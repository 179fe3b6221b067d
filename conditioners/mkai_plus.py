"""MKAI with a fourth view, rendered through a camera that is estimated from the history frames.

Those frames show the robot in a known pose, which suffices for calibration. The dataset's calibration is never read.
"""

from .mkai import MKAI


class MKAIPlus(MKAI):
    """MKAI on the orthographic views and the estimated camera's view."""

    requires = ("triview", "inferred")
