"""The presets for pretrained backbones."""

import numpy as np
import pytest

from experiments.config import build_config
from experiments.runs.planner import Planner
from tests.tiny_dataset import generate_angles


@pytest.mark.parametrize("preset", ["gpu", "paper"])
def test_pauses_are_excluded_unless_moving_clips_is_disabled(workspace_directory, wan22, preset):
    for number in range(12):
        paused_angles = np.concatenate([np.zeros(5), 1 + generate_angles(number)[5:]])
        np.savetxt(workspace_directory / f"data/take{number}.csv", paused_angles, header="turn", comments="")
    base_overrides = {"data.path": "data", "data.mapping": "data/ioi.yaml", "backbone.pretrained": str(wan22)}
    base_overrides |= {"data.size": 32, "data.future": 4, "data.clip_stride": 4, "metrics.test": "psnr"}

    def list_first_frames(overrides):
        plan = Planner()(build_config(preset, base_overrides | overrides, "test"))
        return plan.clip_index.get_clips("test").table[:, 1].tolist()

    assert 0 not in list_first_frames({})
    assert 0 in list_first_frames({"data.moving_clips": False})
