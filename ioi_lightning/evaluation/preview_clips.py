"""Selects the evaluated clips whose frames are saved for previews."""

PREVIEW_CLIP_COUNT = 4


def select_preview_indices(clip_count: int) -> list[int]:
    """Return up to ``PREVIEW_CLIP_COUNT`` evenly spaced clip indices.

    Reports recompute these indices to label stored videos, so the formula must not change.
    """
    return sorted({(2 * index + 1) * clip_count // (2 * PREVIEW_CLIP_COUNT) for index in range(PREVIEW_CLIP_COUNT)})
