from types import SimpleNamespace

import numpy as np

from ioi_lightning.calibration.body import Body
from ioi_lightning.calibration.consensus import combine_fits
from ioi_lightning.calibration.identifiability import Undecided
from ioi_lightning.calibration.parameters import RobotCorrection
from ioi_lightning.calibration.priors import build_camera_prior
from tests.calibration.synthetic_video import MEAN_JOINTS, SIZE


def make_fit(gain, offset, is_undecided):
    correction = RobotCorrection(np.array(gain, float), np.array(offset, float), 0.0, np.zeros((0, 6)))
    return SimpleNamespace(
        estimate=SimpleNamespace(correction=correction),
        undecided=Undecided(*np.tile(np.array(is_undecided, bool), (3, 1))),
        report=SimpleNamespace(is_arm_hidden=np.array([False])),
    )


def test_undecided_fits_are_ignored_and_conflicting_signs_are_unchanged(embodiment):
    fits = [
        make_fit([1, 1, 1], [0, 0, 0], [0, 1, 1]),
        make_fit([-1, 1, 1], [0, 0, 0], [0, 1, 1]),
        make_fit([-1, -1, 1], [0, 0.3, 0], [0, 0, 1]),
    ]
    posterior, undecided = combine_fits(fits, build_camera_prior(Body(embodiment, MEAN_JOINTS), SIZE))
    assert posterior.correction.gain.tolist() == [1, -1, 1]
    assert posterior.correction.offset.tolist() == [0, 0.3, 0]
    assert undecided.sign.tolist() == [True, False, True]
