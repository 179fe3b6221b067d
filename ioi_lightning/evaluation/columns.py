"""How reports display a metric. This is stored with each result, so that reports never import a metric's module."""

import math
from typing import Literal

from ioi_lightning.storage.records import FrozenModel

ROLLOUT_PREFIX = "rollout_"
"""Precedes the name of a metric in the column of its rollout scores."""

_SIGNIFICANT_DIGITS = 3
_MAX_DECIMAL_PLACES = 12


class MetricColumn(FrozenModel):
    """The direction, number of decimal places and description of one column of results."""

    better: Literal["higher", "lower"] = "higher"
    digits: int | None = None
    meaning: str = ""

    def get_decimal_places(self, typical_value: float) -> int:
        """Return ``digits`` if it is set, and otherwise enough for three significant digits of ``typical_value``."""
        if self.digits is not None:
            return self.digits
        if not typical_value or not math.isfinite(typical_value):
            return _SIGNIFICANT_DIGITS - 1
        exponent = math.floor(math.log10(abs(typical_value)))
        return min(_MAX_DECIMAL_PLACES, max(0, _SIGNIFICANT_DIGITS - 1 - exponent))
