"""An exponential moving average (EMA) of the trainable weights."""

from collections.abc import Sequence
from typing import Any

import lightning
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ioi_lightning.storage.migrations.weight_keys import upgrade_weight_key

RAW_WEIGHTS_KEY = "raw_weights"


def gather_full_tensor(weight: Tensor) -> Tensor:
    """Return ``weight``, gathered from all ranks if it is sharded. Every rank must call this."""
    return weight.full_tensor() if isinstance(weight, DTensor) else weight


def distribute_like(weight: Tensor, value: Tensor) -> Tensor:
    """Return the full tensor ``value`` with the device and sharding of ``weight``. Every rank must call this."""
    if isinstance(weight, DTensor):
        return distribute_tensor(value, weight.device_mesh, weight.placements)
    return value.to(weight)


def get_trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the parameters that are averaged, in the order in which a checkpoint lists their averages."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def map_to_parameter_names(module: nn.Module, values: Sequence[Tensor]) -> dict[str, Tensor]:
    """Key ``values``, one per trainable parameter, by ``state_dict`` name. A tied parameter has several names."""
    values_by_id = {id(parameter): value for parameter, value in zip(get_trainable_parameters(module), values)}
    parameters = module.named_parameters(remove_duplicate=False)
    return {name: values_by_id[id(parameter)] for name, parameter in parameters if id(parameter) in values_by_id}


class MovingAverage(lightning.Callback):
    """An exponential moving average of the trainable weights. Validation and the final model use the averages.

    A checkpoint's ``state_dict`` holds the averages. The raw weights are in this callback's state, and are restored to
    the module when training resumes. Lightning's ``WeightAveraging`` would copy the frozen backbone too.
    """

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.step = 0
        self.averages: list[Tensor] = []
        self._raw_weights: list[Tensor] = []
        """A copy of the raw weights while the module holds the averages, and otherwise empty."""
        self._module: nn.Module | None = None
        """The module that is training. None before training starts and after it ends."""

    def _get_weights(self) -> list[Tensor]:
        if self._module is None:
            return []
        return [parameter.detach() for parameter in get_trainable_parameters(self._module)]

    def on_train_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self._module = pl_module
        weights = self._get_weights()
        values = self.averages or [gather_full_tensor(weight).clone() for weight in weights]
        self.averages = [distribute_like(weight, value) for weight, value in zip(weights, values)]
        self._raw_weights = [distribute_like(weight, value) for weight, value in zip(weights, self._raw_weights)]
        self._restore_raw_weights()

    def on_train_batch_end(
        self, trainer: lightning.Trainer, pl_module: lightning.LightningModule, *_: Any, **__: Any
    ) -> None:
        if trainer.global_step > self.step:
            self.step = trainer.global_step
            # Bias correction as in Adam, so that the initial weights do not contribute.
            update_rate = (1 - self.decay) / (1 - self.decay**self.step)
            for average, weight in zip(self.averages, self._get_weights()):
                average.lerp_(weight, update_rate)

    def _load_averages(self) -> None:
        for weight, average in zip(self._get_weights(), self.averages):
            weight.copy_(average)

    def _restore_raw_weights(self) -> None:
        for weight, raw_weight in zip(self._get_weights(), self._raw_weights):
            weight.copy_(raw_weight)
        self._raw_weights = []

    def on_validation_start(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        if self._module is not None:
            self._raw_weights = [weight.clone() for weight in self._get_weights()]
            self._load_averages()

    def on_validation_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        if self._module is not None:
            self._restore_raw_weights()

    def on_train_end(self, trainer: lightning.Trainer, pl_module: lightning.LightningModule) -> None:
        self._load_averages()
        self._module = None

    def get_averaged_state_dict(self) -> dict[str, Tensor]:
        """Return the averages by parameter name during training, and otherwise {}. Every rank must call this."""
        if self._module is None:
            return {}
        return map_to_parameter_names(self._module, [gather_full_tensor(average) for average in self.averages])

    def state_dict(self) -> dict[str, Any]:
        raw_weights = self._raw_weights or self._get_weights()
        return {
            "step": self.step,
            "averages": [gather_full_tensor(average) for average in self.averages],
            RAW_WEIGHTS_KEY: [gather_full_tensor(weight) for weight in raw_weights],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step = state_dict["step"]
        self.averages = state_dict["averages"]
        self._raw_weights = state_dict.get(RAW_WEIGHTS_KEY, [])


def upgrade_average_state(checkpoint: dict[str, Any], module: nn.Module) -> None:
    """Move the averages into ``state_dict`` if it holds the raw weights, as it did in formats 1 and 2.

    The keys of ``state_dict`` stay as stored, so that it can still be compared with an export of the same release.
    """
    state = checkpoint.get("callbacks", {}).get(MovingAverage.__qualname__)
    if not state or not state["averages"] or RAW_WEIGHTS_KEY in state:
        return
    weights = checkpoint["state_dict"]
    stored_keys = {upgrade_weight_key(module, key): key for key in weights}
    trainable_names = [name for name, parameter in module.named_parameters() if parameter.requires_grad]
    state[RAW_WEIGHTS_KEY] = [weights[stored_keys[name]] for name in trainable_names]
    averages = map_to_parameter_names(module, state["averages"])
    checkpoint["state_dict"] = weights | {stored_keys[name]: average for name, average in averages.items()}
