"""The model and its DataModule under a user's own Lightning Trainer."""

import json
import os
import subprocess
import sys

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import experiments
from ioi_lightning import WorldModel
from tests.helpers import FAST_SETTINGS, flatten_weights, read_rows
from tests.tiny_dataset import ABLATE, FIT, SEARCH, URDF

pytestmark = pytest.mark.slow

DDP_SCRIPT = """
import json, lightning, experiments

if __name__ == "__main__":
    changes = {"scheme": "adaln", "data.path": "data", "data.test_clips": 5, "metrics.batch_size": 2}
    model, data = experiments.build("tiny.yaml", changes)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", devices=2, strategy="ddp")
    trainer.fit(model, data)
    (results,) = trainer.test(model, data)
    if trainer.is_global_zero:
        model.export("model")
        print(json.dumps([results, len(model.scores.tallies["test"].values)]), file=open("results.json", "w"))
"""
COUNTER_CALLBACK = """
from pathlib import Path
import lightning

class Counter(lightning.Callback):
    def __init__(self, file: str):
        self.file = Path(file)

    def on_train_end(self, trainer, model):
        with self.file.open("a") as stream:
            print(trainer.global_step, file=stream)
"""


@torch.no_grad()
def compute_test_psnr(model, data):
    """Return the mean PSNR of the predicted test frames, computed with scikit-image."""
    psnrs = []
    for batch in data.test_dataloader():
        predictions = model.predict_step(batch._replace(other_controls=None)).frames
        for truth, prediction in zip(batch.truth, predictions, strict=True):
            future = truth.frames[-len(prediction) :]
            psnrs += map(peak_signal_noise_ratio, future.numpy(), prediction.numpy(), strict=True)
    return np.mean(psnrs)


def test_custom_logger_and_callbacks_receive_the_metrics(tmp_path):
    model, data = experiments.build("smoke", FAST_SETTINGS | {"scheme": "adaln"})
    early_stopping = EarlyStopping("validation/psnr", mode="max", patience=1, min_delta=99)
    logger = CSVLogger(tmp_path)
    trainer = lightning.Trainer(max_epochs=5, accelerator="cpu", logger=logger, callbacks=[early_stopping])
    trainer.fit(model, data)
    (results,) = trainer.test(model, data)
    assert trainer.current_epoch == 2 and trainer.global_step == 2 * len(data.train_dataloader())
    assert results.keys() >= {"test/psnr", "test/action_gain"}
    assert results["test/psnr"] == pytest.approx(compute_test_psnr(model, data), abs=1e-3)
    logged = {key for row in read_rows(tmp_path / "lightning_logs/version_0/metrics.csv") for key in row if row[key]}
    assert logged >= {"train/epoch_loss", "validation/loss", "validation/psnr", "test/psnr"}
    restored = WorldModel.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    assert flatten_weights(restored).equal(flatten_weights(model))


def test_data_module_works_without_a_trainer():
    model, data = experiments.build("smoke", FAST_SETTINGS | {"scheme": "adaln"})
    for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader()):
        assert model.compute_loss(next(iter(loader))).isfinite().all()


def test_two_ranks_evaluate_every_clip_once(workspace_directory):
    (workspace_directory / "train_ddp.py").write_text(DDP_SCRIPT)
    subprocess.run(
        [sys.executable, "train_ddp.py"], check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=240
    )
    results, clip_count = json.loads((workspace_directory / "results.json").read_text())
    changes = {"scheme": "adaln", "data.path": "data", "data.test_clips": 5}
    model, data = experiments.build("tiny.yaml", changes)
    model.load_state_dict(WorldModel.from_export("model").state_dict())
    (single_process_results,) = lightning.Trainer(accelerator="cpu", logger=False).test(model, data)
    assert clip_count == 5 and results == pytest.approx(single_process_results, abs=1e-3)


def test_callbacks_and_loggers_are_configurable_in_studies_searches_and_fit(
    workspace_directory, run_cli, run_cli_expect_error, trained_directories
):
    (workspace_directory / "counter.py").write_text(COUNTER_CALLBACK)
    callback_spec = "{class_path: counter.py, init_args: {file: steps.txt}}"
    run_cli(*ABLATE, "--set", f"trainer.callbacks=[{callback_spec}]", "trainer.loggers=CSVLogger")
    run_cli(*SEARCH, "--set", f"trainer.callbacks=[{callback_spec}]")
    (workspace_directory / "custom.yaml").write_text(f"trainer:\n  max_steps: 3\n  callbacks: [{callback_spec}]")
    run_cli(*FIT, "--config", "custom.yaml")
    assert (workspace_directory / "steps.txt").read_text().split() == ["4", "4", "4", "3"]
    (metrics_file,) = workspace_directory.glob("out/runs/adaln-*/lightning_logs/*/metrics.csv")
    assert "validation/psnr" in metrics_file.read_text()
    assert "EarlyStoping" in run_cli_expect_error(*ABLATE, "--set", "trainer.callbacks=EarlyStoping")


def test_model_learns_to_use_its_actions(workspace_directory, run_cli):
    """Each frame's brightness is its joint angle, which is sampled independently, so only the actions predict it."""
    for number in range(16):
        angles = np.random.default_rng(number).uniform(-1, 1, 40)
        (workspace_directory / f"lamp/take{number}").mkdir(parents=True)
        for frame, angle in enumerate(angles):
            brightness = round(128 + 100 * angle)
            image = Image.new("RGB", (16, 16), (brightness,) * 3)
            image.save(workspace_directory / f"lamp/take{number}/{frame}.png")
        np.savetxt(workspace_directory / f"lamp/take{number}.csv", angles, header="turn", comments="")
    (workspace_directory / "lamp/arm.urdf").write_text(URDF)
    (workspace_directory / "lamp/ioi.yaml").write_text((workspace_directory / "data/ioi.yaml").read_text())
    changes = {"data.path": "lamp", "scheme": "adaln", "data.future": 1, "data.clip_stride": 1, "data.batch_size": 16}
    changes |= {"backbone.small": {"codec_frames": 1, "codec_pixels": 16, "codec_channels": 1, "steps": 40}}
    changes |= {"metrics.test": "psnr,action_gain", "data.test_clips": 32, "model.lr": 0.02}
    model, data = experiments.build("tiny.yaml", changes)
    trainer = lightning.Trainer(max_steps=160, accelerator="cpu", logger=False, limit_val_batches=0)
    (before,) = trainer.test(model, data)
    trainer.fit(model, data)
    (after,) = trainer.test(model, data)
    assert before["test/action_gain"] == 0 and after["test/action_gain"] > 3
    assert after["test/psnr"] > before["test/psnr"] + 3
