"""The stages that train one run's model on the frozen backbone. Their output is the run's export."""

from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from experiments.config import setting_categories
from experiments.config.instantiation import get_class_spec_identity
from experiments.config.plan import Stage
from ioi_lightning.storage import cache, revisions
from ioi_lightning.storage.checkpoints import CHECKPOINT_FILE
from ioi_lightning.storage.exports import EXPORT_DIRECTORY

if TYPE_CHECKING:
    from lightning import Trainer

    from ioi_lightning.data.datamodule import ClipDataModule
    from ioi_lightning.models.world_model import WorldModel

_REFINER_CHECKPOINT_DIRECTORY = Path(EXPORT_DIRECTORY, "polishing")
"""Relative to the run directory. Interrupted runs of earlier releases have their checkpoint here."""


class ModelStage(Stage):
    """A stage whose id covers the config keys and revisions of itself and of the model stages before it."""

    output = "model"

    @property
    def id_revisions(self) -> tuple[object, ...]:
        """The revisions that this stage adds to its id and to the ids of later stages."""
        return ()

    @abstractmethod
    def run(self, trainer: Trainer, model: WorldModel, data: ClipDataModule, run_directory: Path) -> None:
        """Train ``model`` in place, resuming from a checkpoint in ``run_directory`` if there is one."""

    @cached_property
    def id(self) -> str:
        plan = self.plan
        config = plan.config
        next_index = plan.stages.index(self) + 1
        later_keys = tuple(key for stage in plan.stages[next_index:] for key in stage.config_keys)
        uses_calibration = any(control.calibrated for control in plan.controls)
        inputs: list[object] = [
            plan.identity,
            setting_categories.get_weight_settings(config, later_keys),
            plan.clip_index.split_manifest.compute_digest("train", uses_calibration),
            self._get_robot_identity(),
            plan.backbone_id,
            plan.list_instructions("train"),
        ]
        if config.trainer.callbacks:  # a callback can stop or alter training based on validation results
            interval = setting_categories.select_settings(config, ("trainer.val_check_interval",))
            inputs.append([get_class_spec_identity(callback) for callback in config.trainer.callbacks])
            inputs.append((interval, plan.get_scoring_inputs("validation")))
        for stage in plan.stages[:next_index]:
            if isinstance(stage, ModelStage):
                inputs += stage.id_revisions
        inputs += revisions.get_changed_revisions(*self._list_training_revisions())
        return cache.compute_digest(revisions.ENCODING, revisions.TRAINING, inputs, *plan.clip_revisions)

    def _get_robot_identity(self) -> object:
        source = self.plan.clip_index.source
        embodiment = source.embodiment
        workspace = None if source.workspace is None else source.workspace.tolist()
        return embodiment.robot.fingerprint, embodiment.joint_names, embodiment.held_joints, workspace

    def _list_training_revisions(self) -> list[str]:
        """Return the names of the revisions that apply to this run's optimizer and trainable layers."""
        plan = self.plan
        names = []
        if plan.is_trainable and plan.config.model.optimizer == "adamw":
            names.append("ADAMW")
        if plan.config.model.lora_rank:
            names.append("LORA")
        if plan.scheme and plan.scheme.copies_blocks:
            names.append("SIDE_BLOCKS")
        return names


class ConditionerFitting(ModelStage):
    """Trains the conditioner and any LoRA layers. ``WorldModel`` calls ``Conditioner.study`` before the first step."""

    name = "conditioner fitting"

    @property
    def is_enabled(self) -> bool:
        return not self.plan.is_reference

    @property
    def config_keys(self) -> tuple[str, ...]:  # type: ignore[override]
        """Every non-default key that affects the weights and that no other model stage declares."""
        other_stages = [stage for stage in self.plan.stages if isinstance(stage, ModelStage) and stage is not self]
        other_keys = tuple(key for stage in other_stages for key in stage.config_keys)
        return tuple(setting_categories.get_weight_settings(self.plan.config, other_keys))

    @property
    def clip_count(self) -> int:
        config = self.plan.config
        return config.trainer.max_steps * config.data.batch_size if self.plan.is_trainable else 0

    def run(self, trainer: Trainer, model: WorldModel, data: ClipDataModule, run_directory: Path) -> None:
        from experiments.training import fitting

        if model.trainable_parameter_count:
            fitting.fit_model(trainer, model, data, run_directory / CHECKPOINT_FILE)


class RefinerFinetuning(ModelStage):
    """Fine-tunes the autoencoder's refiner on the trained model's predictions."""

    name = "refiner fine-tuning"
    config_keys = ("model.polish_steps",)

    @property
    def id_revisions(self) -> tuple[object, ...]:
        return (revisions.MODEL_REFINER,)

    @property
    def is_enabled(self) -> bool:
        return bool(self.plan.scheme and self.plan.config.model.polish_steps)

    def download(self) -> None:
        from experiments.pretraining.discriminator import download_feature_extractor

        download_feature_extractor()

    def run(self, trainer: Trainer, model: WorldModel, data: ClipDataModule, run_directory: Path) -> None:
        from experiments.pretraining.refiner_finetuning import finetune_refiner

        if model.components.autoencoder.get_trained_state():  # restored from the checkpoint
            return
        finetune_refiner(model, data, self.plan.config.trainer, run_directory / _REFINER_CHECKPOINT_DIRECTORY)
        if model.trainable_parameter_count:
            trainer.save_checkpoint(run_directory / CHECKPOINT_FILE, weights_only=False)
