"""The world model: a frozen backbone and a trainable conditioner, trained by flow matching on future latents."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import lightning
import torch
from torch import Tensor

from ioi_lightning.backbone.adapter import TextEmbedding
from ioi_lightning.backbone.autoencoder import Autoencoder
from ioi_lightning.batch import Batch, HeadBatch, Prediction
from ioi_lightning.conditioner import Conditioner, Controls
from ioi_lightning.data.samplers import TrainingBatches
from ioi_lightning.errors import InputError
from ioi_lightning.evaluation.callbacks import MetricsCallback
from ioi_lightning.models import flow_matching, serialization
from ioi_lightning.models.builder import ModelComponents, restore_components
from ioi_lightning.models.head_inference import compute_head_loss, finish_frames, gather_head_inputs
from ioi_lightning.models.noise import NoiseId, NoisePurpose, sample_clip_noise
from ioi_lightning.optim.factory import create_optimizer
from ioi_lightning.optim.moving_average import MovingAverage, distribute_like, gather_full_tensor, upgrade_average_state
from ioi_lightning.optim.schedule import create_scheduler
from ioi_lightning.runtime.notes import emit_note
from ioi_lightning.storage.checkpoints import AUTOENCODER_STATE, read_checkpoint
from ioi_lightning.storage.embedded_backbone import BACKBONE_FILES
from ioi_lightning.storage.exports import AUTOENCODER_PREFIX, StoredModel, TrainingCost
from ioi_lightning.storage.migrations.checkpoints import upgrade_training_state
from ioi_lightning.storage.migrations.weight_keys import upgrade_weight_keys
from ioi_lightning.storage.records import FORMAT_VERSION, check_version

_DEFAULT_HEAD_LR = {"muon": 5e-3, "adamw": 1e-3}

_PRECISIONS = ("32-true", "bf16-mixed")
_VALIDATION_SEED = 0
"""Validation uses this noise seed for every model, so that its results differ between seeds only by the weights."""


class WorldModel(lightning.LightningModule):
    """Predict future video frames from context frames and actions.

    Create one with ``experiments.build``, or load one with ``from_export`` or ``load_from_checkpoint``.
    """

    def __init__(self, components: ModelComponents) -> None:
        super().__init__()
        self.components = components
        self.backbone = components.backbone
        self.conditioner = components.conditioner
        self.head = components.head
        self.controls = components.controls
        self.rig = components.controls.rig
        self.split_manifest = components.split_manifest
        self.data = components.config.data
        self.settings = components.config.settings
        self.geometry = components.backbone_source.geometry
        self.context_latent_count = self.data.memory + self.geometry.count_latent_frames(self.data.history)
        """The number of clean latent frames: memory and history."""
        self.scores = MetricsCallback()
        self._noise_seed = components.config.seed
        self.save_hyperparameters(components.config.to_dict(), logger=False)
        self._frozen_keys = frozenset(key for key, parameter in self.named_parameters() if not parameter.requires_grad)
        self.backbone.gradient_checkpointing = bool(self.settings.gradient_checkpointing)
        if self.settings.compile:
            self.backbone.compile_blocks(self.conditioner)
        self.strict_loading = False  # Checkpoints omit the frozen weights. on_load_checkpoint validates the keys.
        self.train()

    @property
    def autoencoder(self) -> Autoencoder:
        """The autoencoder, on the model's device. It is not a submodule, so that DDP and FSDP do not wrap it."""
        return self.components.autoencoder.to(self.device)

    @property
    def trainable_parameter_count(self) -> int:
        """The number of scalar parameters that the optimizer updates."""
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    @property
    def lr(self) -> float:
        """The peak learning rate, ``model.lr``. Lightning's ``lr_find`` sets it."""
        return self.settings.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self.settings = self.settings.replace(lr=float(value))
        self.components = replace(self.components, config=self.components.config.replace(settings=self.settings))
        self.hparams["settings"] = self.settings.to_dict()
        # The callback LearningRateFinder sets it after the scheduler has been created.
        for config in self._trainer.lr_scheduler_configs if self._trainer else ():
            config.scheduler.base_lrs[0] = self.lr

    def get_prompt(self, instruction: str) -> str:
        """Return the prompt that training would have used for an episode with ``instruction``."""
        config = self.components.config
        return instruction if config.instructions else config.prompt

    # Flow matching

    def build_velocity_field(
        self, history: Tensor, controls: Controls, text: TextEmbedding, context_frames: Tensor | None = None
    ) -> flow_matching.VelocityField:
        """Encode ``controls`` once, and return the velocity field of the future latents.

        Args:
            history: (B, C, F_history, h, w) the clean latents of ``context_frames``.
            controls: The controls of the whole clip.
            text: The encoded prompts.
            context_frames: (B, memory + history, H, W, 3) uint8.
        """
        with self._autocast():
            embedding = self.conditioner.encode(controls)

        def predict_velocity(future: Tensor, tau: Tensor) -> Tensor:
            with self._autocast():
                return self.backbone.predict_velocity(
                    history, future, tau, text, self.conditioner, embedding, context_frames
                )

        return predict_velocity

    @torch.no_grad()
    def sample_latents(
        self,
        history: Tensor,
        controls: Controls,
        text: TextEmbedding,
        noise: Tensor,
        context_frames: Tensor | None = None,
    ) -> Tensor:
        """Sample future latents from ``noise`` (B, C, F_future, h, w), with classifier-free guidance on ``controls``.

        For the other arguments, see ``build_velocity_field``.
        """
        settings = self.settings
        velocity = self.build_velocity_field(history, controls, text, context_frames)
        if settings.guidance != 1 and controls:
            unconditional = self.build_velocity_field(history, controls.map(torch.zeros_like), text, context_frames)
            velocity = flow_matching.apply_guidance(unconditional, velocity, settings.guidance)
        shift = settings.sample_shift or self.components.backbone_source.noise_schedule
        return flow_matching.sample_latents(velocity, noise, settings.solver, settings.sample_steps, shift)

    def generate_frames(
        self,
        history: Tensor,
        context_frames: Tensor,
        controls: Controls,
        text: TextEmbedding,
        ids: Sequence[NoiseId],
        head_batch: HeadBatch | None = None,
    ) -> Tensor:
        """Sample and decode the future frames (B, future, H, W, 3), as uint8.

        ``ids`` and the model's seed determine each clip's noise. A model with a pixel head needs ``head_batch``, with
        all future frames. For the other arguments, see ``build_velocity_field``.
        """
        latents = None
        if not self.settings.head_only:
            shape = (history.shape[1], self.data.future // self.geometry.temporal_stride, *history.shape[3:])
            noise, _ = self._sample_noise(NoisePurpose.SAMPLING, ids, shape)
            latents = torch.cat([history, self.sample_latents(history, controls, text, noise, context_frames)], 2)
        if self.head is None:
            assert latents is not None
            return self.autoencoder.decode_future(latents, context_frames, self.data.memory)
        assert head_batch is not None
        decoded = self._decode_for_head(latents, context_frames)
        with self._autocast():
            return finish_frames(self.head, decoded, context_frames, controls, head_batch)

    def _decode_for_head(self, latents: Tensor | None, context_frames: Tensor) -> Tensor:
        """Decode the future frames without the refiner, which the head replaces. None repeats the last frame."""
        if latents is None:
            return context_frames[:, -1:].expand(-1, self.data.future, -1, -1, -1)
        return self.autoencoder.decode(latents[:, :, self.data.memory :])[:, self.data.history :]

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the (B,) training loss: that of flow matching, plus that of a pixel head.

        The head trains on the flow's detached estimate of the clean latents, and gives the conditioner no gradient.
        """
        loss, latents = self._compute_flow_loss(batch)
        if self.head is None:
            return loss
        assert batch.head is not None
        decoded = self._decode_for_head(latents, batch.context_frames)
        inputs = gather_head_inputs(decoded, batch.context_frames, batch.controls, batch.head)
        with self._autocast():
            return loss + compute_head_loss(self.head, inputs, batch.head)

    def _compute_flow_loss(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return the (B,) loss, and the clip's estimated latents. ``batch.ids`` determine all random numbers."""
        if self.settings.head_only:
            return batch.latents.new_zeros(len(batch.ids)), None
        history, future = batch.latents.tensor_split([self.context_latent_count], 2)
        noise, (tau, dropout_samples) = self._sample_noise(NoisePurpose.TRAINING, batch.ids, future.shape[1:])
        if self.settings.history_noise:
            history = self._add_history_noise(history, batch.ids)
        controls = batch.controls
        if self.settings.action_dropout:
            keep_mask = dropout_samples >= self.settings.action_dropout
            controls = controls.map(lambda control: control * keep_mask.view(-1, *[1] * (control.ndim - 1)))
        velocity = self.build_velocity_field(history, controls, batch.text, batch.context_frames)
        tau = flow_matching.shift_flow_times(tau, self.settings.train_shift)
        loss, estimate = flow_matching.compute_loss(velocity, future, noise, tau)
        return loss, torch.cat([batch.latents[:, :, : self.context_latent_count], estimate], 2)

    def _sample_noise(self, purpose: NoisePurpose, ids: Sequence[NoiseId], shape: Sequence[int]) -> tuple[Tensor, ...]:
        return sample_clip_noise(self._noise_seed, purpose, ids, shape, self.device)

    def _add_history_noise(self, history: Tensor, ids: Sequence[int]) -> Tensor:
        """Mix in noise at a random level, on which the model is not conditioned.

        The first memory frame stays clean, because it is a real frame during rollouts too.
        """
        real, generated = history.tensor_split([min(1, self.data.memory)], 2)
        noise, (levels, _) = self._sample_noise(NoisePurpose.HISTORY, ids, generated.shape[1:])
        return torch.cat([real, generated.lerp(noise, self.settings.history_noise * levels.view(-1, 1, 1, 1, 1))], 2)

    def _autocast(self) -> torch.autocast:
        """Return bfloat16 autocast if the config enables it, and otherwise a context that keeps the caller's mode."""
        device_type = self.device.type
        if self.components.config.use_bfloat16:
            return torch.autocast(device_type, torch.bfloat16)
        dtype = torch.get_autocast_dtype(device_type)
        return torch.autocast(device_type, dtype, enabled=torch.is_autocast_enabled(device_type))

    # Lightning's training and evaluation hooks

    def setup(self, stage: str) -> None:
        """Raise ``InputError`` if the Trainer's precision is not supported."""
        if self.trainer.precision not in _PRECISIONS:
            raise InputError(
                f"The precision {self.trainer.precision} is not supported. Use {' or '.join(_PRECISIONS)}, which keep "
                "the trainable weights, the flow times and the position embeddings in float32."
            )

    def on_train_start(self) -> None:
        """Call ``conditioner.study`` if the scheme overrides it, unless training is resuming."""
        if self.global_step or type(self.conditioner).study is Conditioner.study:
            return
        dataset = getattr(self.trainer.train_dataloader, "dataset", None)
        if not isinstance(dataset, TrainingBatches):
            raise InputError("This scheme's study() needs whole episodes. Pass the run's DataModule to the Trainer.")
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.components.config.seed)
            self.conditioner.study(dataset.data.iter_training_episodes())

    def training_step(self, batch: Batch, batch_idx: int = 0) -> Tensor:
        """Log and return the mean loss."""
        loss = self.compute_loss(batch).mean()
        self.log("train/loss", loss, prog_bar=True, sync_dist=True)
        self.log("train/epoch_loss", loss, on_step=False, on_epoch=True, sync_dist=True, batch_size=len(batch.ids))
        return loss

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> Prediction:
        """Generate the future frames for ``batch.controls``, and from the same noise for ``batch.other_controls``."""
        history = batch.latents[:, :, : self.context_latent_count]
        generate = partial(self.generate_frames, history, batch.context_frames)
        frames = generate(batch.controls, batch.text, batch.ids, batch.head)
        if not batch.other_controls:
            return Prediction(frames)
        return Prediction(frames, generate(batch.other_controls, batch.text, batch.ids, batch.other_head))

    def validation_step(self, batch: Batch, batch_idx: int = 0) -> Any:
        """Return the ``Prediction``, with each clip's flow-matching loss, which excludes that of a pixel head."""
        self._noise_seed = _VALIDATION_SEED
        try:
            loss = None if self.settings.head_only else self._compute_flow_loss(batch)[0]
            return self.predict_step(batch)._replace(loss=loss)
        finally:
            self._noise_seed = self.components.config.seed

    def test_step(self, batch: Batch, batch_idx: int = 0) -> Any:
        """Return the ``Prediction`` for the metrics callback."""
        return self.predict_step(batch)

    def configure_callbacks(self) -> list[lightning.Callback]:
        """Return the metrics callback, and a moving average if ``model.ema_decay`` is set."""
        if not self.settings.ema_decay:
            return [self.scores]
        return [self.scores, MovingAverage(self.settings.ema_decay)]

    def build_optimizer(self, use_bfloat16: bool = False) -> torch.optim.Optimizer:
        """Return the optimizer that ``model.optimizer`` selects, for the trainable parameters."""
        settings = self.settings
        groups = [([*self.backbone.parameters(), *self.conditioner.parameters()], settings.lr)]
        if self.head:
            groups.append((list(self.head.parameters()), settings.head_lr or _DEFAULT_HEAD_LR[settings.optimizer]))
        optimizer = None
        for parameters, lr in groups:
            trainable = [parameter for parameter in parameters if parameter.requires_grad]
            if trainable and optimizer:
                optimizer.add_param_group({"params": trainable, "lr": lr})
            elif trainable:
                optimizer = create_optimizer(trainable, settings.replace(lr=lr), use_bfloat16)
        if optimizer is None:
            raise InputError("This model has no trainable parameters. Choose another scheme, or set model.lora_rank.")
        return optimizer

    def configure_optimizers(self) -> Any:
        """Return the optimizer, and the schedule ``model.schedule`` over the Trainer's total number of steps."""
        total_steps = self.trainer.estimated_stepping_batches
        if not 0 < total_steps < float("inf"):
            raise InputError(
                "The learning rate schedule needs a finite number of steps. Give the Trainer max_steps or max_epochs."
            )
        optimizer = self.build_optimizer(self.components.config.use_bfloat16 or self.trainer.precision == "bf16-mixed")
        scheduler = create_scheduler(optimizer, self.settings, int(total_steps))
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "name": "train/lr"}]

    def configure_model(self) -> None:
        """Shard the blocks with FSDP2 if the strategy is ``ModelParallelStrategy``."""
        if self.device_mesh is None:
            return
        from torch.distributed.fsdp import FSDPModule, fully_shard

        mesh = self.device_mesh["data_parallel"]
        self.backbone.shard(self.conditioner, mesh)
        if self.head and not isinstance(self.head, FSDPModule):
            fully_shard(self.head, mesh=mesh)

    # Exports and checkpoints

    @classmethod
    def from_export(cls, directory: str | Path, **overrides: Any) -> Self:
        """Load a model in evaluation mode, on the CPU.

        Args:
            directory: A run's ``model`` directory, or a checkpoint file.
            **overrides: ``conditioner``, the class of a custom scheme; ``plugins``, the files of a custom scheme,
                controls and reader; or fields of the stored config, such as the ``backbone`` path.
        """
        stored = StoredModel(Path(directory))
        model = cls(restore_components(stored, **overrides))
        model.load_weights(stored)
        polish_steps = model.settings.polish_steps
        if stored.checkpoint and polish_steps and not model.components.autoencoder.get_trained_state():
            emit_note(
                f"{stored.path} has model.polish_steps={polish_steps} but no fine-tuned refiner, so it uses the shared "
                "one. Load the run's export, which 'ioi fit' writes after fine-tuning the refiner."
            )
        return model.eval()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **overrides: Any
    ) -> Self:
        """Load a checkpoint onto the device ``map_location``. For ``overrides``, see ``from_export``.

        Lightning's arguments ``strict`` and ``weights_only`` are ignored: both are always in effect.
        """
        for name in ("strict", "weights_only"):
            overrides.pop(name, None)
        if not Path(checkpoint_path).is_file():
            raise InputError(f"{checkpoint_path}: no such checkpoint. Check the path.")
        return cls.from_export(checkpoint_path, **overrides).to(map_location or "cpu")

    def load_weights(self, stored: StoredModel) -> None:
        """Load the trained weights of ``stored``. Raises ``InputError`` if its backbone or scheme differs."""
        serialization.check_backbone_fingerprint(self.components, stored.record.backbone_fingerprint)
        if stored.checkpoint:
            self._upgrade_moving_average(stored.checkpoint)
        weights = stored.read_weights()
        autoencoder_keys = [key for key in weights if key.startswith(AUTOENCODER_PREFIX)]
        autoencoder_state = {key.removeprefix(AUTOENCODER_PREFIX): weights.pop(key) for key in autoencoder_keys}
        self.load_state_dict(self._complete_state_dict(weights))
        if autoencoder_state:
            self.components.autoencoder.load_trained_state(autoencoder_state)

    def get_trainable_state_dict(self) -> dict[str, Tensor]:
        """Return ``state_dict()`` without the frozen parameters, plus the autoencoder's fine-tuned weights."""
        weights = self._remove_frozen_weights(self.state_dict())
        autoencoder_state = self.components.autoencoder.get_trained_state()
        return weights | {AUTOENCODER_PREFIX + key: weight for key, weight in autoencoder_state.items()}

    def export(self, directory: str | Path, cost: TrainingCost | None = None, write: bool = True) -> None:
        """Write the model to ``directory``, for ``from_export``.

        A small backbone and an adaptation are copied. A pretrained backbone is referenced by its hub id or path.

        Args:
            directory: The output directory.
            cost: The training cost to record.
            write: Whether this process writes. With sharded weights, all ranks must call this and only one may write.
        """
        weights = self.get_trainable_state_dict()
        weights = {key: gather_full_tensor(weight).cpu().contiguous() for key, weight in weights.items()}
        if write:
            serialization.export_model(self.components, weights, cost, Path(directory))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Remove the frozen weights, and add everything else that is needed to rebuild the model."""
        checkpoint["state_dict"] = self._remove_frozen_weights(checkpoint["state_dict"])
        # The callback's own hook cannot do this, because Lightning skips it with save_weights_only=True.
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, MovingAverage):
                checkpoint["state_dict"] |= callback.get_averaged_state_dict()
        if autoencoder_state := self.components.autoencoder.get_trained_state():
            checkpoint[AUTOENCODER_STATE] = autoencoder_state
        checkpoint[BACKBONE_FILES] = self._backbone_files
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoint["backbone_fingerprint"] = self.components.backbone_fingerprint
        checkpoint["files"] = serialization.serialize_rig_and_split(self.components)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Validate and migrate ``checkpoint``, and add the frozen weights to its ``state_dict``."""
        format_version = check_version(checkpoint, "The checkpoint")
        if format_version == 1:
            upgrade_training_state(checkpoint)
        serialization.check_backbone_fingerprint(self.components, checkpoint["backbone_fingerprint"])
        if "state_dict" in checkpoint:  # ModelParallelStrategy has already loaded and removed it.
            self._upgrade_moving_average(checkpoint)
            checkpoint["state_dict"] = self._complete_state_dict(checkpoint["state_dict"])
        elif format_version < FORMAT_VERSION:
            self._load_renamed_weights(Path(str(self.trainer.ckpt_path)))
        if autoencoder_state := checkpoint.get(AUTOENCODER_STATE):
            self.components.autoencoder.load_trained_state(autoencoder_state)

    def _upgrade_moving_average(self, checkpoint: dict[str, Any]) -> None:
        self._complete_state_dict(checkpoint["state_dict"])  # Rejects mismatched keys before they are looked up.
        upgrade_average_state(checkpoint, self)

    def _load_renamed_weights(self, checkpoint_path: Path) -> None:
        """Load the weights that ``ModelParallelStrategy`` silently skips, because their keys have been renamed."""
        stored_weights = read_checkpoint(checkpoint_path)["state_dict"]
        state_dict = self.state_dict()
        for key, weight in upgrade_weight_keys(self, stored_weights).items():
            if key not in stored_weights:
                state_dict[key].copy_(distribute_like(state_dict[key], weight))

    @cached_property
    def _backbone_files(self) -> dict[str, Tensor]:
        return serialization.pack_cached_backbone(self.components)

    def _remove_frozen_weights(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: weight for key, weight in state_dict.items() if key not in self._frozen_keys}

    def _complete_state_dict(self, stored_weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Upgrade the keys of ``stored_weights``, validate their shapes, and add the frozen weights."""
        state_dict = self.state_dict()
        trained_weights = upgrade_weight_keys(self, stored_weights)
        expected_shapes = {key: weight.shape for key, weight in self._remove_frozen_weights(state_dict).items()}
        if expected_shapes != {key: weight.shape for key, weight in trained_weights.items()}:
            raise InputError("The stored weights belong to another scheme or other options. Use the original ones.")
        return state_dict | trained_weights
