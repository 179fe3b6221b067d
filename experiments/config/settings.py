"""The root of a run's config, and its ``trainer`` section.

``ioi fit --help`` and the manual's settings reference show the attribute docstrings.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from experiments.config.overrides import flatten_config, unflatten_config
from ioi_lightning.config.base import StrictModel
from ioi_lightning.config.settings import BackboneSettings, DataSettings, MetricSettings, ModelSettings, parse_name_list


class ClassSpec(StrictModel):
    """A callback or logger class and its constructor arguments, in LightningCLI's format."""

    class_path: str
    """The class is given by its name in Lightning, by its import path, or as ``FILE.py`` or ``FILE.py:Class``."""
    init_args: dict[str, Any] = Field(default_factory=dict)
    """These keyword arguments are passed to the constructor."""


def _parse_class_specs(value: Any) -> Any:
    """Expand each bare class path in ``value`` to a ``ClassSpec`` dictionary."""
    entries = value if isinstance(value, list | tuple) else parse_name_list(value)
    return [{"class_path": entry} if isinstance(entry, str) else entry for entry in entries or ()]


class TrainerSettings(StrictModel):
    """The arguments of Lightning's Trainer, and the checkpoint interval."""

    max_steps: int = Field(default=600, ge=1)
    """The conditioner trains for this many optimizer steps."""
    val_check_interval: int = Field(default=200, ge=1)
    """Validation runs once in this many optimizer steps, or after the last step if ``max_steps`` is smaller."""
    accumulate_grad_batches: int = Field(default=1, ge=1)
    """Each device splits its part of ``data.batch_size`` into this many micro-batches. A higher value uses less memory,
    and leaves the batch size and the result unchanged."""
    gradient_clip_val: float = Field(default=1.0, ge=0)
    """Gradients are clipped to this global L2 norm. 0 disables clipping."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """The run uses this device type. ``auto`` selects a GPU if one is available, and ``cuda`` fails without one."""
    devices: int = Field(default=1, ge=1)
    """Each run uses this many devices on each node."""
    num_nodes: int = Field(default=1, ge=1)
    """Each run is distributed over this many nodes."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """A run on several devices replicates the model with ``ddp``, or shards it with ``fsdp``, which requires
    ``model.optimizer=adamw``."""
    precision: Literal["auto", "32-true", "bf16-mixed"] = "auto"
    """Training and sampling use this precision. ``auto`` selects ``bf16-mixed`` if the hardware supports bfloat16
    natively, and ``32-true`` otherwise."""
    checkpoint_every: int = Field(default=100, ge=1)
    """The checkpoint ``last.ckpt``, from which an interrupted run resumes, is written once in this many optimizer
    steps."""
    callbacks: Annotated[tuple[ClassSpec, ...], BeforeValidator(_parse_class_specs)] = ()
    """These callbacks are added to the Trainer. Each is the name of a Lightning class, an import path, ``FILE.py`` or
    ``FILE.py:Class``, either alone or as ``class_path`` with ``init_args``."""
    loggers: Annotated[tuple[ClassSpec, ...], BeforeValidator(_parse_class_specs)] = ()
    """These loggers are used in addition to the TensorBoard logger. They have the same format as ``callbacks``."""

    @property
    def world_size(self) -> int:
        """The number of processes of one run, over all nodes."""
        return self.devices * self.num_nodes


class RunConfig(StrictModel):
    """All settings of one run."""

    scheme: str = "mkai"
    """The run trains this conditioning scheme, given as the name of a bundled scheme or the path of a Python file. In a
    study, ``arms`` sets it."""
    conditioner: dict[str, Any] = Field(default_factory=dict)
    """These options are passed to the scheme's constructor. Bundled schemes take ``size``, ``every`` for side branches,
    ``per_side`` for ``concat``, ``tokens`` for ``cross_attention``, and ``controls`` for all except ``none`` and
    ``hand_window``."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """This seed determines the conditioner's initial weights, the order of the training clips and the training noise.
    In a study, ``seeds`` sets it."""
    data: DataSettings = DataSettings()
    """This section selects the episodes, and defines their clips, splits and rendered controls."""
    backbone: BackboneSettings = BackboneSettings()
    """This section selects the frozen backbone, and configures its pre-training and adaptation."""
    model: ModelSettings = ModelSettings()
    """This section configures the optimizer, the training objective and the sampler."""
    metrics: MetricSettings = MetricSettings()
    """This section selects the validation and test metrics."""
    trainer: TrainerSettings = TrainerSettings()
    """This section configures the training loop and the devices."""

    def apply_overrides(self, overrides: Mapping[str, Any], location: object = "--set") -> RunConfig:
        """Return a validated copy with ``overrides`` applied. An overridden data setting is removed from ``data.auto``.

        Args:
            overrides: Config values, nested or by dotted key.
            location: The file or flag that ``overrides`` came from, for error messages.
        """
        flat_overrides = flatten_config(overrides, location)
        values = flatten_config(self.to_dict())
        values["data.auto"] = [name for name in self.data.auto if f"data.{name}" not in flat_overrides]
        return RunConfig.parse(unflatten_config(values | flat_overrides, location), location)
