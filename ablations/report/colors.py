"""Assign each arm one color for all tables, plots and videos of a report."""

import colorsys
from collections.abc import Iterable

REFERENCE_COLOR = "#8a919c"

_OKABE_ITO_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
"""Distinguishable with color vision deficiency."""
_PALETTE = (*_OKABE_ITO_PALETTE, "#5b3a9e", "#8c8c00", "#882255", "#222222", "#8a5a2b", "#00605e")
_HUE_STEP = 0.381966
"""The golden angle as a fraction of the hue circle, which spreads any number of hues evenly."""


def assign_arm_colors(arms: Iterable[str]) -> dict[str, str]:
    """Return a hex color for each of ``arms``, by order of first appearance, so that results do not affect colors."""
    return {arm: _get_color(index) for index, arm in enumerate(dict.fromkeys(arms))}


def _get_color(index: int) -> str:
    if index < len(_PALETTE):
        return _PALETTE[index]
    channels = colorsys.hsv_to_rgb(index * _HUE_STEP % 1, 0.65, 0.75)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()
