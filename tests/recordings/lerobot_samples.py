"""Writes a LeRobot dataset with any columns, and opens recordings as a run does."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.data.sources import open_sources
from ioi_lightning.media.video import write_mp4
from tests.recordings.samples import EPISODE_LENGTH, make_frames


def make_sinusoids(episode, width):
    """Return (T, width) values in [-1, 1] that start at zero, with a frequency for each episode and column."""
    frequencies = np.random.default_rng(episode).uniform(3, 8, width) * (-1) ** np.arange(width)
    return np.sin(np.linspace(0, 1, EPISODE_LENGTH)[:, None] * frequencies)


def write_dataset(root, episodes, names=None, cameras=("observation.images.top",), **info):
    """Write ``episodes``, each a dictionary of arrays (T, ...). ``names`` has the column names of some of its keys."""
    (root / "meta").mkdir(parents=True)
    (root / "data").mkdir()
    for index, columns in enumerate(episodes):
        table = {key: np.asarray(values).tolist() for key, values in columns.items()}
        pq.write_table(pa.table(table | {"episode_index": [index] * EPISODE_LENGTH}), root / f"data/{index}.parquet")
        for camera in cameras:
            write_mp4(root / f"videos/{camera}/{index}.mp4", make_frames(index), 10)
    features = {key: {"dtype": "float32", "names": (names or {}).get(key)} for key in episodes[0]}
    info |= {
        "codebase_version": "v2.1",
        "fps": 10,
        "data_path": "data/{file_index}.parquet",
        "video_path": "videos/{video_key}/{file_index}.mp4",
        "features": features | {camera: {"dtype": "video"} for camera in cameras},
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def open_source(root, mapping=None, **settings):
    """Open ``root`` with ``mapping``, which is a name, a path, or the content of a mapping file."""
    if isinstance(mapping, dict):
        (root / "mapping.yaml").write_text(yaml.safe_dump(mapping))
        mapping = root / "mapping.yaml"
    return open_sources(DataSettings(path=str(root), mapping=mapping and str(mapping), size=(48, 64), **settings))
