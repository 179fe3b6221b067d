"""PSNR with the true actions, minus PSNR with another clip's actions and the same noise. 0 if actions are ignored."""

from torch import Tensor

from ioi_lightning.evaluation.metric import Metric, Needs, Pair, Setup
from ioi_lightning.evaluation.metrics.psnr import compute_psnr

BETTER = "higher"
DIGITS = 2
NEEDS = Needs(other_controls=True)


def build(setup: Setup) -> Metric:
    """Return the function that computes each frame's PSNR difference, in dB."""

    def score(pair: Pair) -> dict[str, Tensor]:
        swapped = pair.prediction if pair.with_other_controls is None else pair.with_other_controls
        return {"action_gain": compute_psnr(pair.prediction, pair.truth) - compute_psnr(swapped, pair.truth)}

    return score
