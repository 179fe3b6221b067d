"""The statistics of written LeRobot datasets."""

import json

import numpy as np
import pandas as pd
import pytest

from ioi_lightning.recordings.lerobot_writer import create_lerobot_dataset
from ioi_lightning.recordings.provenance import SeenEpisodes

CAMERA_KEY = "observation.images.camera"
JOINTS = [np.random.default_rng(length).normal(length, 2, (length, 3)).astype(np.float32) for length in (30, 9, 17)]
COLORS = [np.random.default_rng(len(joints)).integers(0, 256, (len(joints), 3), np.uint8) for joints in JOINTS]
QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}


@pytest.fixture
def dataset_directory(tmp_path):
    directory = tmp_path / "dataset"
    with create_lerobot_dataset(directory, "abc", (32, 32), 10, SeenEpisodes(episodes=())) as writer:
        for joints, colors in zip(JOINTS, COLORS):
            with writer.record_episode("wave", joints, success=True) as append_frames:
                for chunk in np.split(np.tile(colors[:, None, None], (1, 32, 32, 1)), [4]):
                    append_frames(chunk)
    return directory


def assert_statistics(actual, rows, interpolation="linear"):
    table = pd.DataFrame(rows, dtype=float)
    expected = {"min": table.min(), "max": table.max(), "mean": table.mean(), "std": table.std(ddof=0)}
    for name, values in expected.items():
        np.testing.assert_allclose(np.ravel(actual[name]), values, err_msg=name)
    for name, quantile in QUANTILES.items():
        methods = ("linear", "linear") if interpolation == "linear" else ("lower", "higher")
        lower, upper = (table.quantile(quantile, interpolation=method) for method in methods)
        assert (lower - 1e-9 <= np.ravel(actual[name])).all() and (np.ravel(actual[name]) <= upper + 1e-9).all()
    assert list(actual["count"]) == [len(rows)]


def test_dataset_and_episode_statistics_match_those_of_pandas(dataset_directory):
    statistics = json.loads((dataset_directory / "meta/stats.json").read_text())
    features = json.loads((dataset_directory / "meta/info.json").read_text())["features"]
    assert statistics.keys() == features.keys()
    assert np.shape(statistics[CAMERA_KEY]["q99"]) == (3, 1, 1)
    assert_statistics(statistics["observation.state"], np.concatenate(JOINTS))
    assert_statistics(statistics[CAMERA_KEY], np.concatenate(COLORS) / 255, "none")
    records = pd.read_parquet(dataset_directory / "meta/episodes/chunk-000/file-000.parquet").to_dict("records")
    for record, joints in zip(records, JOINTS, strict=True):
        assert all(f"stats/{key}/q01" in record for key in features)
        actual = {name: record[f"stats/action/{name}"] for name in statistics["action"]}
        assert_statistics(actual, np.concatenate([joints[1:], joints[-1:]]))


@pytest.mark.slow
def test_lerobot_normalizes_by_quantiles_and_after_deleting_an_episode(dataset_directory, tmp_path, monkeypatch):
    pytest.importorskip("lerobot.datasets.lerobot_dataset")
    from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
    from lerobot.datasets.dataset_tools import delete_episodes
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot.processor import NormalizerProcessorStep
    from lerobot.processor.converters import create_transition

    # LeRobot validates encoder options through an API that our release of PyAV lacks. Nothing is encoded here.
    monkeypatch.setattr("lerobot.configs.video.VideoEncoderConfig.validate", lambda self: None)

    def normalize_first_state(dataset, mode):
        features = {"observation.state": PolicyFeature(FeatureType.STATE, (3,))}
        step = NormalizerProcessorStep(features, {FeatureType.STATE: mode}, dataset.meta.stats)
        transition = create_transition(observation={"observation.state": dataset[0]["observation.state"]})
        return step(transition)["observation"]["observation.state"]

    dataset = LeRobotDataset("local/generated", dataset_directory, video_backend="pyav")
    low, high = np.percentile(np.concatenate(JOINTS), [1, 99], axis=0)
    expected = 2 * (JOINTS[0][0] - low) / (high - low) - 1
    np.testing.assert_allclose(normalize_first_state(dataset, NormalizationMode.QUANTILES), expected, atol=1e-5)

    delete_episodes(dataset, [0], tmp_path / "subset", "local/subset")
    subset = LeRobotDataset("local/subset", tmp_path / "subset", video_backend="pyav")
    remaining = np.concatenate(JOINTS[1:])
    expected = (remaining[0] - remaining.mean(0)) / remaining.std(0)
    np.testing.assert_allclose(normalize_first_state(subset, NormalizationMode.MEAN_STD), expected, atol=1e-5)
    np.testing.assert_allclose(subset.meta.stats[CAMERA_KEY]["mean"].ravel(), np.concatenate(COLORS[1:]).mean(0) / 255)
