"""SSIM of each RGB frame, with torchmetrics' Gaussian window of 11 pixels and sigma 1.5."""

from torch import Tensor

from ioi_lightning.evaluation.metric import Metric, Needs, Pair, Setup

BETTER = "higher"
DIGITS = 3
NEEDS = Needs(side=11)


def build(setup: Setup) -> Metric:
    """Return the function that computes the SSIM of each frame."""
    from torchmetrics.functional.image import structural_similarity_index_measure

    def score(pair: Pair) -> dict[str, Tensor]:
        prediction = pair.prediction.movedim(-1, 1)
        truth = pair.truth.movedim(-1, 1)
        values = structural_similarity_index_measure(prediction, truth, data_range=1.0, reduction="none")
        assert isinstance(values, Tensor)
        return {"ssim": values}

    return score
