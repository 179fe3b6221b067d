"""Lightning's tuner, debugging flags, weight averaging and precisions on our model."""

import copy

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner

import experiments
from ioi_lightning import InputError, WorldModel
from tests.helpers import flatten_weights

pytestmark = pytest.mark.slow


class Recorder(lightning.Callback):
    def __init__(self):
        self.latent_sums = []
        self.learning_rates = []
        self.epoch_weights = []

    def on_train_epoch_start(self, trainer, model):
        self.epoch_weights.append(flatten_weights(model))

    def on_train_batch_start(self, trainer, model, batch, index):
        self.latent_sums.append(float(batch.latents.sum()))
        self.learning_rates.append(trainer.optimizers[0].param_groups[0]["lr"])


def create_trainer(**arguments):
    disabled = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    return lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **disabled, **arguments)


def build_model(scheme="adaln", seed=0):
    options = {"size": 8} if scheme == "adaln" else {}
    return experiments.build("tiny.yaml", {"scheme": scheme, "conditioner": options, "seed": seed, "data.path": "data"})


def test_fit_and_export_use_the_learning_rate_from_lr_find(workspace_directory):
    model, data = build_model()
    initial_weights = flatten_weights(model)
    recorder = Recorder()
    trainer = create_trainer(max_steps=3, limit_val_batches=0, callbacks=[recorder])
    suggestion = Tuner(trainer).lr_find(model, datamodule=data, num_training=14, early_stop_threshold=None).suggestion()
    assert flatten_weights(model).equal(initial_weights)
    trainer.fit(model, data)
    assert recorder.learning_rates[:2] == pytest.approx([suggestion / 2, suggestion])
    trainer.save_checkpoint("found.ckpt")
    model.export("model")
    assert [WorldModel.from_export(path).lr for path in ("found.ckpt", "model")] == [suggestion] * 2


def test_overfit_batches_repeats_its_batches(workspace_directory):
    recorder = Recorder()
    create_trainer(max_epochs=2, overfit_batches=2, callbacks=[recorder]).fit(*build_model())
    first, second, *later = recorder.latent_sums
    assert first != second and later == [first, second]


def test_weight_averaging_and_deepcopy_after_validation(workspace_directory):
    model, data = build_model()
    create_trainer().validate(model, data, verbose=False)
    recorder = Recorder()
    averaging = StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None)
    create_trainer(max_epochs=3, limit_train_batches=2, callbacks=[recorder, averaging]).fit(model, data)
    torch.testing.assert_close(flatten_weights(model), torch.stack(recorder.epoch_weights[1:]).mean(0))

    copied = copy.deepcopy(model)
    batch = next(iter(data.val_dataloader()))
    assert copied.compute_loss(batch).equal(model.compute_loss(batch))
    torch.nn.init.ones_(next(copied.conditioner.parameters()))
    assert not copied.compute_loss(batch).equal(model.compute_loss(batch))


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "64-true"])
def test_unsupported_precision_is_rejected_by_name(workspace_directory, precision):
    with pytest.raises(InputError, match=f"{precision}.*32-true.*bf16-mixed"):
        create_trainer(max_steps=1, precision=precision).fit(*build_model())


def test_validation_noise_is_the_same_for_all_seeds_and_test_noise_is_not(workspace_directory):
    validation_results = []
    test_results = []
    for seed in (0, 1):
        model, data = build_model(scheme="none", seed=seed)
        validation_results += create_trainer().validate(model, data, verbose=False)
        test_results += create_trainer().test(model, data, verbose=False)
    assert validation_results[0] == validation_results[1]
    assert test_results[0] != test_results[1]
