"""The ordered list of training stages, and the ids, downloads and dry run that read it."""

import pytest

from ablations.execution import dispatch
from tests.helpers import make_job, make_set_flags, make_smoke_plan

ALL_STAGE_SETTINGS = {
    "backbone.small.restorer_steps": 2,
    "backbone.small.history": False,
    "backbone.adaptation.steps": 2,
    "model.polish_steps": 2,
}
STAGE_NAMES_BY_KEY = {
    "backbone.small.codec_steps": "autoencoder pre-training",
    "backbone.small.steps": "transformer pre-training",
    "backbone.small.restorer_steps": "refiner pre-training",
    "backbone.adaptation.steps": "adaptation",
    "trainer.max_steps": "conditioner fitting",
    "model.polish_steps": "refiner fine-tuning",
}


def test_each_stage_continues_from_the_previous_one():
    stages = make_smoke_plan("adaln", ALL_STAGE_SETTINGS).stages
    assert [stage.name for stage in stages] == list(STAGE_NAMES_BY_KEY.values())
    assert [stage.parent_id for stage in stages] == [None, *(stage.id for stage in stages[:-1])]


@pytest.mark.parametrize(("index", "key"), list(enumerate(STAGE_NAMES_BY_KEY)))
def test_a_setting_changes_the_ids_of_its_stage_and_of_later_stages_only(index, key):
    original = make_smoke_plan("adaln", ALL_STAGE_SETTINGS).stages
    changed = make_smoke_plan("adaln", ALL_STAGE_SETTINGS | {key: 77}).stages
    assert changed[index].settings[key] == 77
    changed_indices = [position for position, stage in enumerate(changed) if stage.id != original[position].id]
    assert changed_indices == list(range(index, len(STAGE_NAMES_BY_KEY)))


@pytest.mark.parametrize(("step_count", "expected_count"), [(0, 0), (2, 1)])
def test_slurm_submission_downloads_the_resnet_only_if_a_refiner_trains(
    step_count, expected_count, tmp_path, monkeypatch
):
    downloads = []
    monkeypatch.setattr(
        "experiments.pretraining.discriminator.download_feature_extractor", lambda: downloads.append("resnet")
    )
    plan = make_smoke_plan("adaln", {"backbone.small.restorer_steps": step_count})
    dispatch.download_models([(plan, make_job(plan, tmp_path))])
    assert len(downloads) == expected_count


def test_dry_run_lists_the_stages_and_names_those_without_an_estimate(run_cli, tmp_path):
    output = run_cli(
        "ablate", "smoke", "--arms", "adaln", "--out", tmp_path, "--dry-run", *make_set_flags(ALL_STAGE_SETTINGS)
    )
    output = " ".join(output.split())
    assert all(name in output for name in STAGE_NAMES_BY_KEY.values())
    assert "Not included: autoencoder pre-training, refiner fine-tuning, reading" in output
