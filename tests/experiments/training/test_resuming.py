"""Early stopping and the moving average across a restart, and the weights that a checkpoint loads."""

import json
import shutil
from typing import NamedTuple

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

import experiments
from experiments.config import build_config
from experiments.runs import standalone
from ioi_lightning import InputError, WorldModel
from tests.helpers import RaiseAtStep, flatten_weights

pytestmark = pytest.mark.slow

TRAINER_ARGUMENTS = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
EMA_SETTINGS = {"scheme": "adaln", "data.path": "data", "model.ema_decay": 0.9, "model.lr": 0.3}


class FitResult(NamedTuple):
    step_count: int
    weights: list[float]


class StopAtStep3(lightning.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 3


class RaiseAtTrainEnd(lightning.Callback):
    def on_train_end(self, *_):
        raise OSError("No space left on device")


def make_early_stopping():
    """Return a callback that stops at the third validation, which is at step 6."""
    return EarlyStopping("validation/psnr", mode="max", patience=2, min_delta=99)


def fit_run(directory, *callbacks, max_steps=12):
    config = build_config("tiny.yaml", EMA_SETTINGS | {"trainer.max_steps": max_steps}, "test")
    export_directory = standalone.fit_run(config, directory, callbacks)
    step_count = json.loads((export_directory / "model.json").read_text())["cost"]["train_steps"]
    return FitResult(step_count, flatten_weights(WorldModel.from_export(export_directory)).tolist())


def downgrade_to_format_2(path):
    """Format 2 had the raw weights in ``state_dict``, and no ``should_stop``."""
    checkpoint = torch.load(path, weights_only=True)
    raw_weights = checkpoint["callbacks"]["MovingAverage"].pop("raw_weights")
    checkpoint["state_dict"] |= dict(zip(checkpoint["state_dict"], raw_weights))
    checkpoint.pop("should_stop", None)
    torch.save(checkpoint | {"format_version": 2}, path)


def test_run_stopped_by_a_callback_does_not_resume_training(workspace_directory):
    expected = fit_run(workspace_directory / "run", StopAtStep3())
    assert expected.step_count == 3
    (workspace_directory / "run/model/model.json").unlink()
    assert fit_run(workspace_directory / "run", StopAtStep3()) == expected


def test_early_stopping_ends_at_the_same_step_wherever_the_run_is_interrupted(workspace_directory):
    expected = fit_run(workspace_directory / "uninterrupted", make_early_stopping())
    assert expected.step_count == 6
    for interruption in (RaiseAtStep(3), RaiseAtTrainEnd()):
        with pytest.raises(OSError):
            fit_run(workspace_directory / "run", make_early_stopping(), interruption)
    assert fit_run(workspace_directory / "run", make_early_stopping()) == expected
    (workspace_directory / "run/model/model.json").unlink()
    downgrade_to_format_2(workspace_directory / "run/last.ckpt")
    assert fit_run(workspace_directory / "run", make_early_stopping()) == expected


def test_format_2_checkpoint_resumes_exactly_and_exports_the_average(workspace_directory):
    expected = fit_run(workspace_directory / "uninterrupted", max_steps=4)
    for interruption in (RaiseAtStep(3), RaiseAtTrainEnd()):
        with pytest.raises(OSError):
            fit_run(workspace_directory / "run", interruption, max_steps=4)
        downgrade_to_format_2(workspace_directory / "run/last.ckpt")
    model = WorldModel.load_from_checkpoint(workspace_directory / "run/last.ckpt")
    assert flatten_weights(model).tolist() == expected.weights
    assert fit_run(workspace_directory / "run", max_steps=4) == expected


@pytest.mark.parametrize("save_weights_only", [False, True])
def test_best_checkpoint_reproduces_its_validation_loss(workspace_directory, save_weights_only):
    model, data = experiments.build("tiny.yaml", EMA_SETTINGS)
    checkpoint_callback = ModelCheckpoint(monitor="validation/loss", save_weights_only=save_weights_only)
    trainer = lightning.Trainer(max_epochs=2, callbacks=[checkpoint_callback], **TRAINER_ARGUMENTS)
    trainer.fit(model, data)
    expected = pytest.approx(float(checkpoint_callback.best_model_score), rel=1e-6)
    assert trainer.validate(model, data, ckpt_path="best")[0]["validation/loss"] == expected
    loaded = WorldModel.load_from_checkpoint(checkpoint_callback.best_model_path)
    assert lightning.Trainer(**TRAINER_ARGUMENTS).validate(loaded, data)[0]["validation/loss"] == expected


def test_user_checkpoint_loads_after_the_cache_is_deleted(workspace_directory, run_cli, monkeypatch):
    monkeypatch.setenv("IOI_CACHE", str(workspace_directory / "cache"))
    model, data = experiments.build("tiny.yaml", EMA_SETTINGS | {"backbone.small.history": False})
    assert model.components.backbone_source.adaptation_path
    trainer = lightning.Trainer(max_steps=1, limit_val_batches=0, enable_checkpointing=False, **TRAINER_ARGUMENTS)
    trainer.fit(model, data)
    trainer.save_checkpoint("user.ckpt")
    checkpoint = torch.load("user.ckpt", weights_only=True)
    backbone_files = checkpoint.pop("backbone_files")
    torch.save(checkpoint | {"format_version": 2}, "format_2.ckpt")

    run_cli("cache", "clear")
    assert flatten_weights(WorldModel.load_from_checkpoint("format_2.ckpt")).equal(flatten_weights(model))
    shutil.rmtree(workspace_directory / "cache")
    assert flatten_weights(WorldModel.load_from_checkpoint("user.ckpt")).equal(flatten_weights(model))

    backbone_files["../outside"] = torch.zeros(1, dtype=torch.uint8)
    torch.save(checkpoint | {"backbone_files": backbone_files}, "invalid.ckpt")
    with pytest.raises(InputError, match="outside its directory"):
        WorldModel.load_from_checkpoint("invalid.ckpt")
