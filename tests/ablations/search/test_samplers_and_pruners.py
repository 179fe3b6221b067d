"""Optuna's own samplers, pruners and tools in a search."""

from itertools import product
from pathlib import Path

import optuna
import pytest
import yaml
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from ablations.execution.optuna_classes import create_pruner
from ablations.search import search
from ablations.search.arm import ArmSearch
from ablations.study import Grid, StudyOverrides
from ablations.study_file import SearchDimension
from experiments.config import ClassSpec
from experiments.runs.planner import Planner
from ioi_lightning import InputError
from tests.helpers import read_rows

SETTINGS = {"preset": "tiny.yaml", "data.path": "data", "conditioner.size": 8}
RANGE_SPACE = {"model.lr": {"low": 0.001, "high": 0.1, "log": True}}
CHOICE_SPACE = {"model.lr": [0.001, 0.01, 0.1], "model.warmup_steps": [0, 2]}


def write_study(**search_settings):
    Path("study.yaml").write_text(yaml.safe_dump({"arms": ["adaln"], "search": search_settings}))
    return "study.yaml"


def create_search(**search_settings):
    grid = Grid(write_study(**search_settings), StudyOverrides.parse(SETTINGS), Planner(), is_search=True)
    return ArmSearch(grid, grid.arms[0])


def sample_points(arm_search, count):
    arm_search.open_study(optuna.storages.InMemoryStorage())
    points = []
    for _ in range(count):
        trial = arm_search.create_trial()
        points.append(tuple(arm_search.suggest_settings(trial).values()))
        arm_search.finish_trial(trial.number, TrialState.COMPLETE, [points[-1][0]])
    return points


@pytest.mark.parametrize(
    "sampler",
    ["tpe", "QMCSampler", "nsgaii", {"class_path": "optuna.samplers.RandomSampler", "init_args": {"seed": 3}}],
)
def test_sampler_is_reproducible_and_repeats_no_point(workspace_directory, sampler):
    arm_search = create_search(sampler=sampler, space=RANGE_SPACE)
    points = sample_points(arm_search, 6)
    assert len(set(points)) == 6
    assert sample_points(arm_search, 6) == points


@pytest.mark.parametrize("sampler", [None, "grid", "brute_force"])
def test_exhaustive_sampler_visits_every_point_first(workspace_directory, sampler):
    points = sample_points(create_search(sampler=sampler, space=CHOICE_SPACE), 7)
    assert sorted(points[:6]) == list(product(*CHOICE_SPACE.values()))


@pytest.mark.parametrize(
    ("search_settings", "message"),
    [
        ({"pruner": "hyperbnad"}, "Did you mean 'hyperband'"),
        ({"sampler": "pathlib.Path"}, "unknown sampler"),
        ({"pruner": {"class_path": "median", "init_args": {"steps": 1}}}, "argument 'steps'"),
        ({"sampler": "grid", "space": RANGE_SPACE}, "list of choices for model.lr"),
    ],
)
def test_invalid_sampler_or_pruner_is_rejected(workspace_directory, search_settings, message):
    with pytest.raises(InputError, match=f"study.yaml: .*{message}"):
        create_search(**search_settings)


def test_wrapped_hyperband_prunes_bad_trials_at_validation_steps():
    init_args = {"wrapped_pruner": {"class_path": "hyperband"}, "patience": 0}
    study = optuna.create_study(
        study_name="s", pruner=create_pruner(ClassSpec(class_path="patient", init_args=init_args), 100, 900)
    )
    pruned_numbers = []
    for number in range(12):
        trial = study.ask()
        for step in (100, 200, 300):
            trial.report(number + step, step)
        if trial.should_prune():
            pruned_numbers.append(number)
        study.tell(trial, number)
    assert pruned_numbers and 0 not in pruned_numbers


@pytest.mark.parametrize(
    ("dimension", "edge_values", "inner_values"),
    [
        ({"choices": [0.04, 0.01, 0.02]}, [0.01, 0.04], [0.02]),
        ({"choices": ["a", "b", "c"]}, [], ["a"]),
        ({"low": 1e-4, "high": 1, "log": True}, [1.1e-4, 0.7], [1e-3, 0.5]),
        ({"low": 0, "high": 100}, [99], [0, 50]),
    ],
)
def test_edge_of_a_dimension(dimension, edge_values, inner_values):
    assert list(filter(SearchDimension(**dimension).is_at_edge, edge_values + inner_values)) == edge_values


def test_search_with_other_settings_gets_its_own_study(workspace_directory):
    storage = optuna.storages.InMemoryStorage()
    names = []
    for space in (RANGE_SPACE, CHOICE_SPACE) * 2:
        arm_search = create_search(space=space)
        arm_search.open_study(storage)
        names.append(arm_search.study.study_name)
    assert names[0] == "adaln" != names[1]
    assert names[2:] == names[:2]


@pytest.mark.slow
def test_results_of_a_search_with_a_pruned_trial(workspace_directory, trained_directories, monkeypatch, capsys):
    monkeypatch.setattr("ablations.search.results._write_plots", lambda *_: None)
    monkeypatch.setattr(optuna.pruners.HyperbandPruner, "prune", lambda self, study, trial: trial.number == 1)
    study_file = write_study(pruner="hyperband", space={"model.lr": [0.001, 0.01, 0.1]})
    assert search(study_file, "out", SETTINGS, trials=2) == []
    assert "edge of its search space: model.lr=0.001 for adaln" in " ".join(capsys.readouterr().err.split())
    assert [directory.joinpath("model").exists() for directory in trained_directories] == [True, False]
    assert not (trained_directories[1] / "last.ckpt").exists()

    study = optuna.load_study(study_name="adaln", storage=JournalStorage(JournalFileBackend("out/search.journal")))
    assert study.metric_names == ["psnr"]
    rows = read_rows(Path("out/trials.csv"))
    assert [row["state"] for row in rows] == ["COMPLETE", "PRUNED"]
    assert float(rows[0]["value"]) == study.best_value
    assert not [column for column in rows[0] if "attrs" in column]
    with pytest.raises(InputError, match="limit of 10000"):
        search(study_file, "out", SETTINGS, trials=10_001)
