import atexit
import gc
import os
from pathlib import Path

import pytest

# The test models are too small to gain from several threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection():
    """Pause garbage collection while the test modules import torch, which saves a third of that time."""
    gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """Share one cache among all xdist workers, as the workers of a study do."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / "cache"
    directory.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IOI_CACHE", str(directory))
        yield directory


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("IOI_TEST_DATA"):
        pytest.skip("IOI_TEST_DATA does not point at the public files")
    return Path(os.environ["IOI_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def panda():
    from ioi_lightning import Robot
    from ioi_lightning.robot.bundled import find_urdf

    return Robot.from_urdf(find_urdf("panda"))


@pytest.fixture(scope="session")
def wan21(tmp_path_factory):
    from tests.tiny_wan import save_tiny_wan

    return save_tiny_wan(tmp_path_factory.mktemp("wan21"), "2.1", text_encoder=True)


@pytest.fixture(scope="session")
def wan22(tmp_path_factory):
    from tests.tiny_wan import save_tiny_wan

    return save_tiny_wan(tmp_path_factory.mktemp("wan22"), "2.2", text_encoder=False)


@pytest.fixture
def invoke_cli(capsys):
    """Return a function that runs ``ioi`` in this process, and returns its exit status and its output."""
    from ablations.cli import main

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        return status, output.out + output.err

    return run


@pytest.fixture(scope="session")
def toy_run(tmp_path_factory):
    """Return the directory of a trained run whose scheme infers a camera and has one memory frame."""
    from tests.helpers import train_run

    return train_run(tmp_path_factory.mktemp("toy"), "mkai_anchored", {"data.memory": 1, "data.future": 4}).directory


@pytest.fixture
def trained_directories(monkeypatch):
    """Run a study's jobs in this process, and return a list that collects the directory of each arm that trains."""
    from experiments.training import fitting
    from tests.helpers import InProcessPool

    directories = []

    def fit(trainer, model, data, checkpoint, fit_model=fitting.fit_model):
        if not model.components.config.pretraining:
            directories.append(checkpoint.parent)
        fit_model(trainer, model, data, checkpoint)

    monkeypatch.setattr("ablations.execution.dispatch.LocalPool", InProcessPool)
    monkeypatch.setattr(fitting, "fit_model", fit)
    return directories


@pytest.fixture
def workspace_directory(tmp_path, monkeypatch):
    """Change to a new directory with twelve tiny episodes in ``data`` and the preset ``tiny.yaml``."""
    from tests.tiny_dataset import write_episodes, write_preset

    monkeypatch.chdir(tmp_path)
    write_episodes(tmp_path / "data", range(12))
    write_preset(tmp_path)
    return tmp_path


@pytest.fixture
def run_cli(invoke_cli):
    """Return a function that runs ``ioi``, asserts success, and returns the output."""

    def run(*arguments):
        status, output = invoke_cli(*arguments)
        assert status == 0, output
        return output

    return run


@pytest.fixture
def run_cli_expect_error(invoke_cli):
    """Return a function that runs ``ioi``, asserts an input error, and returns the output on one line."""

    def run(*arguments):
        status, output = invoke_cli(*arguments)
        assert status == 2, output
        return " ".join(output.split())

    return run
