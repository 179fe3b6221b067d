"""The conditions under which a run uses the bundled backbone."""

import pytest

from ablations.study import Grid, StudyOverrides
from experiments.config import bundle, load_preset
from experiments.runs.planner import Planner
from ioi_lightning import InputError


def test_ood_study_uses_the_bundled_backbone_unchanged():
    grid = Grid("ood", StudyOverrides(), Planner())
    assert bundle.is_usable_without_finetuning(grid.plan_run(grid.arms[0], 0, {}).config)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.split.test_tasks": ["push_cube"]}, r"trained on data.split.test_tasks=\['push_cube'\]"),
        ({"data.sim.first_episode": 999_700}, "episodes 1000000 to 1002399"),
        ({"backbone.small.layers": 3}, "different architecture"),
        ({"backbone.small.history": False}, "different architecture"),
        ({"backbone.small.bundled": False}, "backbone.small.bundled=false"),
    ],
)
def test_incompatible_config_cannot_use_the_bundled_backbone(overrides, message):
    config = load_preset("cpu").apply_overrides(overrides)
    assert not bundle.is_usable_for_initialization(config)
    with pytest.raises(InputError, match=message):
        bundle.check_bundled_backbone(config.apply_overrides({"backbone.small.steps": 0}))


@pytest.mark.parametrize(
    "overrides", [{"data.size": 32}, {"data.sim.moving_camera": True}, {"backbone.small.steps": 9}]
)
def test_other_clips_or_step_counts_require_finetuning(overrides):
    config = load_preset("cpu").apply_overrides(overrides)
    assert bundle.is_usable_for_initialization(config)
    assert not bundle.is_usable_without_finetuning(config)
