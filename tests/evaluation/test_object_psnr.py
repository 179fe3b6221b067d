"""``psnr_objects`` covers only the objects that move."""

import numpy as np
import pytest
import torch

from ioi_lightning.evaluation.metric import Setup
from ioi_lightning.evaluation.scorer import Scorer


def test_static_objects_do_not_inflate_object_psnr():
    labels = torch.tensor([0, 1, 2, 3], dtype=torch.uint8).expand(2, 4, 4)
    truth = torch.full((2, 4, 4, 3), 100, dtype=torch.uint8)
    prediction = truth + 5 * (labels == 3)[..., None].byte()

    def compute_object_psnr(*moving_labels):
        moved = torch.isin(torch.arange(256), torch.tensor(moving_labels, dtype=torch.long))
        return Scorer(["psnr"], Setup())(truth, prediction, labels=labels, moved=moved).get("psnr_objects")

    assert compute_object_psnr() is None
    assert compute_object_psnr(3) == pytest.approx(20 * np.log10(255 / 5), abs=1e-3)
    quantization_error = np.random.default_rng(0).uniform(-0.5, 0.5, 100_000) / 255
    assert compute_object_psnr(2) == pytest.approx(-10 * np.log10(np.mean(quantization_error**2)), abs=0.05)
