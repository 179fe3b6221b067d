"""Classify settings by what they affect. An unlisted setting is assumed to affect the trained weights.

In a tuple of keys, an entry that ends in a dot selects a whole section.
"""

from experiments.config import Overrides, RunConfig, flatten_config

_INDIRECTLY_HASHED_KEYS = (
    "scheme",
    "conditioner.",
    "seed",
    "data.path",
    "data.test_path",
    "data.reader",
    "data.mapping",
    "data.cameras",
    "data.auto",
    "data.include",
    "data.exclude",
    "data.keep_static_video",
    "data.split.",
    "data.sim.",
    "data.test_clips",
    "data.validation_clips",
    "backbone.pretrained",
    "metrics.test",
    "metrics.validation",
    "metrics.rollout_chunks",
    "trainer.callbacks",
)
"""Ids hash the content that these settings select, such as source code, episodes, clips and frozen weights."""

RESULT_INVARIANT_KEYS = (
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.strategy",
    "trainer.accumulate_grad_batches",
    "trainer.val_check_interval",
    "trainer.checkpoint_every",
    "trainer.loggers",
    "model.compile",
    "model.gradient_checkpointing",
    "metrics.batch_size",
    "metrics.i3d_weights",
)
"""These settings change a result only by floating-point rounding."""

SAMPLING_KEYS = ("model.guidance", "model.solver", "model.sample_steps", "model.sample_shift")
"""These settings affect the scores, but not the weights."""

OPTIMIZER_KEYS = (
    "model.optimizer",
    "model.muon_rows",
    "model.lr",
    "model.weight_decay",
    "model.warmup_steps",
    "model.schedule",
    "model.decay_fraction",
    "model.head_lr",
)
"""These settings do not apply to a run without trainable parameters."""

TRAINING_ONLY_KEYS = (
    *OPTIMIZER_KEYS,
    "model.train_shift",
    "model.ema_decay",
    "model.history_noise",
    "model.polish_steps",
    "model.head",
    "model.head_only",
    "model.head_size",
    "model.head_frames",
    "model.action_dropout",
    "trainer.max_steps",
    "trainer.gradient_clip_val",
    "data.batch_size",
    "data.contact_repeats",
    "data.split.",
    "backbone.small.",
)
"""These settings cannot be changed when a trained model is evaluated."""

_DEFAULTS = flatten_config(RunConfig().to_dict())


def matches_key(key: str, keys: tuple[str, ...]) -> bool:
    """Return whether ``key`` is in ``keys``, or in a section that ``keys`` selects."""
    return any(key.startswith(entry) if entry.endswith(".") else key == entry for entry in keys)


def get_non_default_settings(config: RunConfig) -> Overrides:
    """Return the settings that differ from their defaults. Ids hash only these, so adding a setting changes no id."""
    settings = flatten_config(config.to_dict())
    return {key: value for key, value in settings.items() if key not in _DEFAULTS or value != _DEFAULTS[key]}


def select_settings(config: RunConfig, keys: tuple[str, ...]) -> Overrides:
    """Return the non-default settings that match ``keys``."""
    return {key: value for key, value in get_non_default_settings(config).items() if matches_key(key, keys)}


def get_weight_settings(config: RunConfig, excluded_keys: tuple[str, ...] = ()) -> Overrides:
    """Return the non-default settings that the id of the weights hashes by value, except ``excluded_keys``."""
    ignored_keys = _INDIRECTLY_HASHED_KEYS + RESULT_INVARIANT_KEYS + SAMPLING_KEYS + excluded_keys
    return {key: value for key, value in get_non_default_settings(config).items() if not matches_key(key, ignored_keys)}


def list_differing_keys(first: RunConfig, second: RunConfig) -> list[str]:
    """Return the dotted keys whose values differ between two configs."""
    first_values = flatten_config(first.to_dict())
    second_values = flatten_config(second.to_dict())
    return [key for key in first_values | second_values if first_values.get(key) != second_values.get(key)]
