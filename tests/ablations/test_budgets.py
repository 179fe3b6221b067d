"""Studies with several training budgets, which share the stable phase of their schedule."""

import re
import shutil
from pathlib import Path

import lightning
import pytest
import torch

from ablations.grid import ablate, plan_studies
from ablations.output_directory import OutputDirectory
from ablations.study import StudyOverrides
from experiments.config.budgets import compute_stable_id
from experiments.runs.directory import RunDirectory
from ioi_lightning import WorldModel
from tests.helpers import flatten_weights
from tests.tiny_dataset import ABLATE, FIT

pytestmark = pytest.mark.slow

FILM_SCHEME = Path(__file__).parents[2] / "docs/examples/film.py"
SETTINGS = {
    "preset": "tiny.yaml",
    "data.path": "data",
    "arms": ["adaln"],
    "conditioner.size": 8,
    "model.ema_decay": 0.5,
}
SETTINGS |= {"trainer": {"val_check_interval": 4, "checkpoint_every": 100, "accumulate_grad_batches": 2}}


@pytest.fixture
def trained_steps(workspace_directory, trained_directories, monkeypatch):
    """Return a list that collects the index of each optimizer step of an arm. Reports are not written."""
    steps = []

    def step_optimizer(model, *arguments):
        if not model.components.config.pretraining:
            steps.append(model.global_step)
        lightning.LightningModule.optimizer_step(model, *arguments)

    monkeypatch.setattr(WorldModel, "optimizer_step", step_optimizer)
    monkeypatch.setattr("ablations.grid.write_report", lambda *_, **__: None)
    return steps


def read_outcome(run):
    weights = flatten_weights(WorldModel.from_export(run.export_directory)).tolist()
    return weights, run.result.metrics, run.result.train_flops, run.validation_curve


def find_budget_runs(directory):
    output_directory = OutputDirectory(directory)
    (study,) = output_directory.read_studies()
    runs = output_directory.find_runs()
    return {cell.axes["budget"]: runs[cell.run] for cell in study.cells if cell.arm == "adaln"}


def plan_cells(study="smoke", **overrides):
    ((_, cells),) = plan_studies([study], StudyOverrides.parse(SETTINGS | overrides))
    return cells


def test_budget_gives_the_same_numbers_alone_with_others_and_added_later(trained_steps):
    assert ablate("smoke", "together", SETTINGS | {"budgets": [9, 3, 5]}) == []
    assert trained_steps == [*range(3), *range(2, 5), *range(4, 9)]
    runs = find_budget_runs("together")
    expected = {budget: read_outcome(run) for budget, run in runs.items()}
    assert [run.result.train_steps for run in runs.values()] == [3, 5, 9]
    assert runs[9].result.train_flops == 3 * runs[3].result.train_flops
    assert runs[9].validation_curve.steps == [4, 8]
    assert all(run.checkpoint_path.exists() for run in runs.values())

    trained_steps.clear()
    ablate("smoke", "later", SETTINGS | {"budgets": [5]})
    ablate("smoke", "later", SETTINGS | {"budgets": [9]})
    assert trained_steps == [*range(5), *range(4, 9)]
    runs = find_budget_runs("later")
    assert [read_outcome(run) for run in runs.values()] == [expected[5], expected[9]]

    # Without an intact stable checkpoint, the budget trains alone.
    shutil.rmtree(runs[9].path)
    runs[5].stable_checkpoint_path.write_text("damaged")
    trained_steps.clear()
    ablate("smoke", "later", SETTINGS | {"budgets": [9]})
    assert trained_steps == [*range(9)]
    assert read_outcome(find_budget_runs("later")[9]) == expected[9]


def test_five_budgets_cost_little_more_than_the_largest(workspace_directory, run_cli):
    def estimate_flops(budgets):
        output = run_cli(*ABLATE, "--budgets", budgets, "--dry-run")
        return float(re.search(r"conditioner fitting +\d+ +(\S+)", output)[1])

    assert estimate_flops("160,320,640,1280,2560") / estimate_flops("2560") == pytest.approx(2800 / 2560, abs=0.06)


def test_seeds_and_folds_have_their_own_stable_phase_and_untrained_rows_have_one_run(workspace_directory):
    changes = {"data.split.folds": 2}
    cells = plan_cells(arms=["none", "adaln"], seeds=[0, 1], budgets=[5, 10], **changes)
    plans_by_arm = {arm: [cell.plan for cell in cells if cell.arm == arm] for arm in ("adaln", "none", "codec")}
    assert [len({plan.id for plan in plans}) for plans in plans_by_arm.values()] == [8, 4, 2]
    assert len(set(map(compute_stable_id, plans_by_arm["adaln"]))) == 4
    assert {cell.plan.config.model.schedule for cell in plan_cells()} == {"cosine"}


def test_edited_scheme_drops_its_other_budgets_from_the_table(workspace_directory):
    output_directory = OutputDirectory("out")
    for budget, activation in ((5, "GELU"), (10, "SiLU"), (20, "SiLU")):
        Path("film.py").write_text(FILM_SCHEME.read_text().replace("GELU", activation))
        overrides = StudyOverrides.parse(SETTINGS | {"plugins": "film.py", "budgets": budget})
        output_directory.register_study(*plan_studies(["smoke"], overrides)[0])
    (study,) = output_directory.read_studies()
    assert [cell.axes["budget"] for cell in study.cells if cell.arm == "film"] == [10, 20]
    assert [cell.axes["budget"] for cell in study.cells if cell.arm == "adaln"] == [5, 10, 20]


def test_budgets_conflict_with_a_fixed_number_of_steps(workspace_directory, run_cli_expect_error):
    output = run_cli_expect_error(*ABLATE, "--budgets", "5,10", "--set", "trainer.max_steps=7")
    assert "the budgets determine trainer.max_steps" in output


def test_fit_extends_a_run_and_test_scores_its_earlier_checkpoints(trained_steps, run_cli, run_cli_expect_error):
    checkpoint_callback = "[{class_path: ModelCheckpoint, init_args: {every_n_train_steps: 2, save_top_k: -1}}]"
    flags = ["--model.schedule=wsd", "--conditioner.size=8", f"--trainer.callbacks={checkpoint_callback}"]
    run_cli(*FIT, *flags)
    run_cli("fit", "--out", "run", "--trainer.max_steps=7")
    assert trained_steps == [*range(4), *range(3, 7)]
    run_cli("test", "--out", "run", "--trainer.max_steps=7")
    final_result = RunDirectory(Path("run/budget-7/test")).result
    run_cli("test", "--ckpt_path", next(Path("run/checkpoints").glob("*step=2.ckpt")))
    (early_result,) = [RunDirectory(path).result for path in Path("run").glob("test*")]
    assert (early_result.train_steps, final_result.train_steps) == (2, 7)
    assert early_result.metrics != final_result.metrics

    assert "model.lr is 0.015 and not 0.5" in run_cli_expect_error("fit", "--out", "run", "--model.lr=0.5")
    checkpoint = torch.load("run/last.ckpt", weights_only=True)
    checkpoint["hyper_parameters"]["seed"] = 1
    torch.save(checkpoint, "other.ckpt")
    assert "differs from the run in seed" in run_cli_expect_error("test", "--out", "run", "--ckpt_path", "other.ckpt")
