"""Detection and oversampling of the clips in which the robot approaches an object."""

import numpy as np

from ioi_lightning.data.contact_sampling import detect_contact_clips, get_epoch_clip_indices
from tests.helpers import make_smoke_plan


def test_contact_detection_depends_on_the_link_path_and_not_on_the_outcome():
    heights = np.interp(np.arange(17), [0, 8, 16], [0.4, 0.0, 0.4])
    link_positions = np.outer(heights, [0, 0, 1])[:, None]
    stationary_cube = np.zeros((17, 1, 3))
    lifted_cube = link_positions * (np.arange(17) > 8)[:, None, None]
    for cube in (stationary_cube, lifted_cube):
        assert detect_contact_clips(link_positions, cube, np.arange(0, 16, 4), 1, 4).tolist() == [
            False,
            True,
            True,
            False,
        ]


def test_epoch_contains_every_clip_and_repeats_only_contact_clips():
    clip_index = make_smoke_plan("none", {"data.contact_repeats": 3, "data.future": 4}).clip_index
    clip_starts = clip_index.get_clips("train").table[:, 1]
    counts = np.bincount(get_epoch_clip_indices(clip_index), minlength=len(clip_starts))
    assert set(counts) == {1, 3}
    assert set(counts[clip_starts == 0]) == {1}
