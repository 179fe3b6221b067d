"""NaN and infinity are failures. Only None means that a metric does not apply."""

import math

import numpy as np
import pytest

from ioi_lightning.evaluation.distances import pack_distance_features
from ioi_lightning.evaluation.scorer import aggregate_metrics


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_non_finite_value_makes_the_result_nan(value):
    clip_metrics = [{"valid": np.array([2.0]), "invalid": np.array([1.0, value])}, {"invalid": np.array([1.0, 1.0])}]
    results = aggregate_metrics(clip_metrics)
    assert results["valid"] == 2 and math.isnan(results["invalid"])


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_features_make_both_distances_nan(value):
    clip_metrics = [
        pack_distance_features("fvd", "kvd", np.full(3, index), np.full(3, index + 0.5)) for index in range(3)
    ]
    clip_metrics[0]["fvd/prediction"][0] = value
    results = aggregate_metrics(clip_metrics)
    assert math.isnan(results["fvd"]) and math.isnan(results["kvd"])
