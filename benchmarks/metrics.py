"""Time the scoring of seven arms: our scorer, against the same libraries called on whole batches for each arm."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from lpips import LPIPS
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

from benchmarks.timing import BenchmarkResult, measure_median_seconds, require_matching_outputs
from ioi_lightning.evaluation.distances import compute_frechet_distance
from ioi_lightning.evaluation.metric import Setup
from ioi_lightning.evaluation.metrics import fvd_dinov2, lpips
from ioi_lightning.evaluation.scorer import Scorer, aggregate_metrics
from ioi_lightning.storage import cache

_ARM_COUNT = 7
_METRIC_NAMES = ("psnr", "ssim", "lpips", "fvd_dinov2")


def _load_reference_lpips() -> LPIPS:
    """Return the lpips package's own network, with the weights that our metric uses."""
    network = LPIPS(net="vgg", pnet_rand=True, pretrained=False, verbose=False)
    trunk_weights = lpips.load_trunk().state_dict()
    network.net.load_state_dict({key: trunk_weights[key.partition(".")[2]] for key in network.net.state_dict()})
    for head, weights in zip(network.lins, lpips.read_head_weights()):
        head.load_state_dict({"model.1.weight": weights.view(1, -1, 1, 1)})
    return network


def _score_with_scorer(targets: torch.Tensor, predictions: torch.Tensor, scores: list[list[float]]) -> None:
    """Append one row of metrics to ``scores`` for each arm in ``predictions`` (arms, B, T, H, W, 3)."""
    cache.clear(["features"])
    for arm_predictions in predictions:
        scorer = Scorer(_METRIC_NAMES, Setup(cache_true_features=True, pixel_count=targets[..., 0].numel()))
        metrics = aggregate_metrics([scorer(*pair) for pair in zip(targets, arm_predictions)])
        scores.append([metrics[name] for name in _METRIC_NAMES])


def _extract_reference_features(dino: Any, frames: torch.Tensor, clip_count: int) -> np.ndarray:
    embeddings = dino(fvd_dinov2.preprocess_frames(frames)).pooler_output
    return np.stack([fvd_dinov2.pool_embeddings(clip) for clip in embeddings.chunk(clip_count)])


@torch.no_grad()
def _score_with_reference(
    dino: Any, vgg: Any, targets: torch.Tensor, predictions: torch.Tensor, scores: list[list[float]]
) -> None:
    """Do the same as ``_score_with_scorer``, with torchmetrics, lpips and transformers."""
    for arm_predictions in predictions:
        frame_batches = [video.flatten(0, 1) / 255 for video in (arm_predictions, targets)]
        images = [frames.movedim(-1, 1) for frames in frame_batches]
        features = [_extract_reference_features(dino, frames, len(targets)) for frames in frame_batches]
        psnr = peak_signal_noise_ratio(images[0], images[1], data_range=1.0, dim=(1, 2, 3))
        ssim: Any = structural_similarity_index_measure(images[0], images[1], data_range=1.0)
        lpips_distance = vgg(*images, normalize=True).mean()
        scores.append([float(psnr), float(ssim), float(lpips_distance), compute_frechet_distance(*features)])


def run(include_compiled: bool) -> Iterator[BenchmarkResult]:
    """Yield one result per frame size, on one thread as in a study's workers."""
    generator = torch.Generator().manual_seed(0)
    torch.set_num_threads(1)
    dino = fvd_dinov2.load_pretrained_network()
    vgg = _load_reference_lpips()
    Scorer(_METRIC_NAMES, Setup())  # Loads our networks before timing starts.
    for clip_count, frame_size in ((4, 64), (2, 128)):
        targets = torch.randint(200, (clip_count, 8, frame_size, frame_size, 3), dtype=torch.uint8, generator=generator)
        predictions = targets + torch.randint(50, (_ARM_COUNT, *targets.shape), dtype=torch.uint8, generator=generator)
        actual: list[list[float]] = []
        expected: list[list[float]] = []
        runners = {
            "ioi": partial(_score_with_scorer, targets, predictions, actual),
            "reference": partial(_score_with_reference, dino, vgg, targets, predictions, expected),
        }
        seconds = measure_median_seconds(1, runners, warm_up=False)
        require_matching_outputs(np.allclose(actual, expected, rtol=1e-3), "the metrics")
        size = f"{clip_count} clips of 8 x {frame_size} px"
        yield BenchmarkResult("metrics_vs_reference", size, seconds["ioi"], seconds["reference"])
