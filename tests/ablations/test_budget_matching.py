"""Budget matching, FLOP counts, and a preset's per-scheme settings."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ablations.study import Grid, StudyOverrides
from experiments.config import build_config, load_preset, load_tuned_overrides
from experiments.estimation.meta_model import MetaModel, count_training_flops
from experiments.runs.planner import Planner
from experiments.runs.preparation import build_untrained_model, prepare_run
from ioi_lightning import InputError
from ioi_lightning.models import schemes
from ioi_lightning.plugins.registry import SCHEMES
from tests.helpers import get_training_batch, make_smoke_plan, read_rows
from tests.tiny_dataset import TINY


def plan_arms(study, **overrides):
    grid = Grid(str(study), StudyOverrides(**overrides), Planner())
    return {arm.name: grid.plan_run(arm, 0, {}) for arm in grid.arms}


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["cross_attention", "mkai", "warp_residual"])
def test_meta_device_counts_match_a_real_training_step(scheme, monkeypatch):
    # FlopCounterMode does not count oneDNN's kernels.
    monkeypatch.setattr("ioi_lightning.kernels.linear._IS_ONEDNN_SUPPORTED", False)
    plan = make_smoke_plan(scheme)
    backbone, data = prepare_run(plan)
    model = build_untrained_model(plan, backbone, data)
    batch = get_training_batch(data)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model.compute_loss(batch).mean().backward()
    assert count_training_flops(plan, 1) == pytest.approx(counter.get_total_flops(), rel=0.01)
    assert MetaModel.from_plan(plan).trainable_params == model.trainable_parameter_count


@pytest.mark.slow
def test_matched_study_gives_every_arm_the_baseline_budget():
    plans = plan_arms("matched")
    parameter_counts = torch.tensor([MetaModel.from_plan(plan).trainable_params for plan in plans.values()])
    flops = torch.tensor([count_training_flops(plan, plan.config.trainer.max_steps) for plan in plans.values()])
    assert parameter_counts.max() < 1.1 * parameter_counts.min()
    assert flops.max() < 1.01 * flops.min()
    assert plans["mkai"].id == plan_arms("table5")["mkai"].id


def test_every_trainable_bundled_scheme_has_a_size_option():
    assert [name for name in SCHEMES.list_names() if "size" not in schemes.list_option_names(name)] == ["none"]


@pytest.mark.slow
def test_report_shows_the_matched_budgets(workspace_directory, run_cli, trained_directories):
    (workspace_directory / "equal.yaml").write_text("arms: [additive, adaln]\nbaseline: adaln\nequal: parameters\n")
    run_cli("ablate", "equal.yaml", *TINY, "--out", "out")
    additive, adaln, *_ = read_rows(workspace_directory / "out/results.csv")
    assert float(additive["trainable_params"]) == pytest.approx(float(adaln["trainable_params"]), rel=0.01)
    plan = plan_arms("equal.yaml", preset="tiny.yaml", changes={"data.path": str(workspace_directory / "data")})[
        "additive"
    ]
    assert float(additive["train_flops"]) == pytest.approx(count_training_flops(plan, plan.config.trainer.max_steps))
    assert "matched to adaln in trainable parameter count" in (workspace_directory / "out/report.md").read_text()


@pytest.mark.slow
def test_arm_that_cannot_match_the_parameter_count_is_rejected(tmp_path):
    study = tmp_path / "equal.yaml"
    study.write_text("arms: [channels, mkai]\nequal: [parameters]\n")
    with pytest.raises(InputError, match="'mkai' cannot match .* largest arm the baseline"):
        plan_arms(study)


def test_each_scheme_has_its_tuned_learning_rate_unless_overridden():
    scheme_settings = load_tuned_overrides("cpu")
    assert list(scheme_settings) == [arm.scheme for arm in Grid("tuning", StudyOverrides(), Planner()).arms]
    for name, plan in plan_arms("tuning").items():
        assert (
            plan.config.model.lr
            == scheme_settings[name]["model.lr"]
            == build_config("cpu", {"scheme": name}, "").model.lr
        )
    assert {plan.config.model.lr for plan in plan_arms("tuning", changes={"model.lr": 0.7}).values()} == {0.7}
    assert {plan.config.model.lr for plan in plan_arms("tuning", preset="smoke").values()} == {
        load_preset("cpu").model.lr
    }
