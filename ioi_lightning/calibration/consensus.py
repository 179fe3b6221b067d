"""Combines the robot parameters of several fits, one for each camera pose."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ioi_lightning.calibration.fit import Fit
from ioi_lightning.calibration.identifiability import Undecided
from ioi_lightning.calibration.parameters import Prior, RobotCorrection


def combine_fits(fits: Sequence[Fit], prior: Prior) -> tuple[Prior, Undecided]:
    """Return the prior for further cameras, and the joint values that remain undecided.

    Each joint value is the median of the fits that decided it. A sign on which they disagree is undecided.
    Joints whose offset is undecided, and bases that no fit observed, stay free. All other values are fixed.
    """
    gains, offsets, lags, bases = map(np.array, zip(*(fit.estimate.correction for fit in fits)))
    sign_masks, range_masks, offset_masks = map(np.array, zip(*(fit.undecided for fit in fits)))
    is_positive = ((gains > 0) & ~sign_masks).any(0)
    is_negative = ((gains < 0) & ~sign_masks).any(0)
    is_sign_undecided = is_positive == is_negative
    undecided = Undecided(is_sign_undecided, range_masks.all(0) | is_sign_undecided, offset_masks.all(0))
    initial_gain = prior.correction.gain
    signs = np.where(undecided.sign, np.sign(initial_gain), np.where(is_negative, -1, 1))
    ranges = np.where(undecided.range, np.abs(initial_gain), _compute_masked_median(np.abs(gains), range_masks))
    offset = _compute_masked_median(offsets, offset_masks)
    is_free = undecided.offset & (prior.offset_std > 0)
    is_base_hidden = np.all([fit.report.is_arm_hidden[1:] for fit in fits], 0)
    posterior = replace(
        prior,
        correction=RobotCorrection(signs * ranges, offset, float(np.median(lags)), np.median(bases, 0)),
        lag_std=0.0,
        offset_std=prior.offset_std * is_free,
        gain_std=prior.gain_std * is_free,
        base_std=prior.base_std * is_base_hidden[:, None],
    )
    return posterior, undecided


def _compute_masked_median(values: np.ndarray, excluded: np.ndarray) -> np.ndarray:
    """Return the median of each column of ``values`` (fits, J), or its first row where all rows are ``excluded``."""
    columns = zip(values.T, excluded.T)
    return np.array([column[0] if mask.all() else np.median(column[~mask]) for column, mask in columns])
