"""A run's config: its settings, presets and overrides, and the plan that it resolves to.

The names exported here can be imported without torch.
"""

from experiments.config.overrides import Overrides, flatten_config, unflatten_config
from experiments.config.paths import parse_assignments, resolve_paths, split_class_path
from experiments.config.presets import PRESET_DIRECTORY, build_config, find_yaml, load_preset, load_tuned_overrides
from experiments.config.settings import ClassSpec, RunConfig, TrainerSettings

__all__ = [
    "PRESET_DIRECTORY",
    "ClassSpec",
    "Overrides",
    "RunConfig",
    "TrainerSettings",
    "build_config",
    "find_yaml",
    "flatten_config",
    "load_preset",
    "load_tuned_overrides",
    "parse_assignments",
    "resolve_paths",
    "split_class_path",
    "unflatten_config",
]
