"""No command overwrites a file that it did not write, and errors name damaged files."""

import shutil

import pytest

from tests.tiny_dataset import ABLATE, FIT, SEARCH, URDF

pytestmark = pytest.mark.usefixtures("trained_directories")
RENDER = ("render", "--urdf", "data/arm.urdf", "--joints", "data/take0.csv", "--size", 32)


def read_contents(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ((*ABLATE, "--out", "."), "results.csv"),
        ((*ABLATE, "--out", "."), "report.md"),
        ((*FIT, "--out", "."), "config.yaml"),
        ((*FIT, "--out", "."), "run.json"),
        ((*FIT, "--out", "."), "model/mine.txt"),
        ((*SEARCH, "--out", "."), "trials.csv"),
        ((*SEARCH, "--out", "."), "best.yaml"),
        ((*RENDER, "--out", "film.mp4"), "film.mp4"),
        (("inspect", "data", "--out", "sheet.png"), "sheet.png"),
    ],
)
def test_a_users_file_stops_the_command_before_any_work(
    workspace_directory, run_cli_expect_error, trained_directories, command, name
):
    (workspace_directory / name).parent.mkdir(exist_ok=True)
    (workspace_directory / name).write_text("{}")
    before = read_contents(workspace_directory)
    assert name.partition("/")[0] in run_cli_expect_error(*command)
    assert read_contents(workspace_directory) == before and not trained_directories


@pytest.mark.slow
def test_a_users_directory_of_curves_is_left_intact(workspace_directory, invoke_cli):
    (workspace_directory / "runs/comparison").mkdir(parents=True)
    (workspace_directory / "runs/comparison/events.out.tfevents.1.mine").write_text("mine")
    invoke_cli(*ABLATE, "--out", ".")
    assert (workspace_directory / "runs/comparison/events.out.tfevents.1.mine").read_text() == "mine"


@pytest.mark.slow
def test_generated_files_are_replaced_until_they_are_edited(workspace_directory, run_cli, run_cli_expect_error):
    for command, name in ((ABLATE, "out/report.md"), ((*RENDER, "--out", "views.png"), "views.png")):
        run_cli(*command)
        run_cli(*command)
        with (workspace_directory / name).open("a") as file:
            file.write("My remarks.")
        assert "has been edited" in run_cli_expect_error(*command)


@pytest.mark.slow
def test_a_second_rollout_keeps_the_first(workspace_directory, run_cli, run_cli_expect_error):
    run_cli(*FIT)
    run_cli("rollout", "run", "--episodes", 2)
    first = read_contents(workspace_directory / "runs/rollout")
    run_cli(*FIT, "--seed", 1, "--out", "other")
    assert "runs/rollout-2" in run_cli("rollout", "other")
    assert "--out" in run_cli_expect_error("rollout", "other", "--out", "runs/rollout")
    assert read_contents(workspace_directory / "runs/rollout") == first


@pytest.mark.slow
def test_other_settings_never_replace_a_run_or_its_scores(workspace_directory, run_cli, run_cli_expect_error):
    run_cli(*FIT)
    run_cli("test", "--out", "run")
    before = read_contents(workspace_directory / "run")
    assert "another --out" in run_cli_expect_error(*FIT, "--model.lr", 0.5)
    run_cli("test", "--out", "run", "--model.sample_steps", 1)
    assert read_contents(workspace_directory / "run").items() >= before.items()


def test_the_hint_for_xacro_names_another_file(workspace_directory, run_cli_expect_error):
    (workspace_directory / "robot.urdf").write_text(URDF.replace("0.3 0 0", "${length} 0 0"))
    message = run_cli_expect_error(*RENDER, "--urdf", "robot.urdf", "--out", "views.png")
    assert "xacro" in message and "> robot.urdf" not in message and "-o robot.urdf" not in message


def truncate_file(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


@pytest.mark.slow
def test_a_damaged_cache_is_rebuilt(workspace_directory, run_cli, monkeypatch):
    monkeypatch.setenv("IOI_CACHE", str(workspace_directory / "cache"))
    run_cli(*FIT, "--scheme", "mkai")
    for file in read_contents(workspace_directory / "cache"):
        truncate_file(file)
    run_cli(*FIT, "--scheme", "mkai", "--out", "again")
    assert len({file.read_bytes() for file in workspace_directory.glob("*/model/trained.safetensors")}) == 1


@pytest.mark.slow
def test_each_damaged_file_of_an_export_is_reported(workspace_directory, run_cli, run_cli_expect_error):
    run_cli(*FIT)
    for file, content in read_contents(workspace_directory / "run/model").items():
        truncate_file(file)
        message = run_cli_expect_error("rollout", "run/model")
        assert file.name in message or file.parent.name in message
        file.write_bytes(content)


@pytest.mark.slow
def test_a_damaged_checkpoint_is_reported_and_kept(workspace_directory, run_cli, run_cli_expect_error):
    run_cli(*FIT)
    shutil.rmtree(workspace_directory / "run/model")
    truncate_file(workspace_directory / "run/last.ckpt")
    for command in (FIT, ("rollout", "run/last.ckpt")):
        message = run_cli_expect_error(*command)
        assert "last.ckpt" in message and "damaged" in message
    assert (workspace_directory / "run/last.ckpt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["videos.npz", "clips.json", "result.json"])
def test_a_damaged_result_is_reported_and_its_remedy_works(
    workspace_directory, run_cli, run_cli_expect_error, trained_directories, name
):
    run_cli(*ABLATE)
    (run,) = workspace_directory.glob("out/runs/adaln-*")
    truncate_file(run / name)
    message = run_cli_expect_error("report", "out")
    assert name in message and "delete result.json" in message
    (run / "result.json").unlink()
    run_cli(*ABLATE)
    assert len(trained_directories) == 1
