"""ST-RRED from scikit-video, on luminance. It measures both spatial and temporal distortion."""

import contextlib
import tempfile
import warnings
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ioi_lightning.evaluation.metric import Metric, Needs, Pair, Setup

BETTER = "lower"
DIGITS = 1
NEEDS = Needs(frames=2, side=64, whole_clip=True)

_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def _compute_real_eig(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ``np.linalg.eig(matrix)``, as real arrays if all eigenvalues are real."""
    values, vectors = np.linalg.eig(matrix)
    return (values, vectors) if values.imag.any() else (values.real, vectors.real)


def _import_strred() -> Any:
    """Import scikit-video's ``strred``, and adapt its two modules to the current NumPy.

    Its latest release, 1.1.11, uses ``np.int`` and expects real output from ``np.linalg.eig``. Those modules get a
    copy of NumPy's namespace with both, so ``numpy`` itself is not modified.
    """
    # On import, scikit-video runs any "ffprobe" in the working directory.
    with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty), warnings.catch_warnings(action="ignore"):
        strred_module = import_module("skvideo.measure.strred")
        pyramid_module = import_module("skvideo.utils.stpyr")
    linalg = SimpleNamespace(vars(np.linalg), eig=_compute_real_eig)
    legacy_numpy = SimpleNamespace(vars(np), int=int, linalg=linalg)
    for module in (strred_module, pyramid_module):
        vars(module)["np"] = legacy_numpy
    return strred_module.strred


def _convert_to_luma(frames: Tensor) -> np.ndarray:
    """Convert RGB ``frames`` (T, H, W, 3) in [0, 1] to BT.601 luma (T, H, W, 1) in [0, 255]."""
    return (255 * frames @ frames.new_tensor(_LUMA_WEIGHTS)).cpu().numpy()[..., None]


def build(setup: Setup) -> Metric:
    """Return the function that computes the ST-RRED of one clip."""
    strred = _import_strred()

    def score(pair: Pair) -> dict[str, Tensor]:
        with np.errstate(all="ignore"):
            _, value, _ = strred(_convert_to_luma(pair.truth), _convert_to_luma(pair.prediction))
        return {"strred": torch.tensor(float(value))}

    return score
