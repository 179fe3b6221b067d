"""Translate the ``state_dict`` keys of submodules that were renamed after release 0.3.0.

Renames are listed by the class that owns the submodule, so a custom scheme that uses the same names is unaffected.
Optimizer and moving-average states are ordered lists, and need no translation.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn

RENAMED_SUBMODULES = {
    "conditioners._forecaster.Forecaster": {"see": "input_proj", "think": "mlp", "answer": "head"},
    "conditioners._gated_block.GatedResidualBlock": {"both": "proj_in", "out": "proj_out"},
    "conditioners._keypoints.KeypointHeatmapRenderer": {"move": "motion_head", "fold": "cells_to_token"},
    "conditioners._window_network.WindowNetwork": {
        "unfold": "token_to_cells",
        "see": "crop_proj",
        "feel": "trajectory_proj",
        "think": "mlp",
        "draw": "window_decoder",
        "fold": "cells_to_token",
        "tell": "global_proj",
        "heed": "forecast_proj",
        "relay": "forecast_skip",
        "painter": "heatmap_renderer",
    },
    "ioi_lightning.backbone.tiny.patch_networks._GatedResidualBlock": {"both": "proj_in", "out": "proj_out"},
    "ioi_lightning.backbone.tiny.refiner._ResidualBlock": {"first": "conv1", "second": "conv2"},
    "ioi_lightning.backbone.tiny.refiner.Refiner": {
        "enter": "conv_in",
        "early": "encoder",
        "coarse": "bottleneck",
        "late": "decoder",
        "leave": "conv_out",
    },
    "ioi_lightning.backbone.tiny.refiner.FineTunedRefiner": {"fine": "detail_head"},
}
"""Maps a class's import path to the old and current attribute names of its submodules. Subclasses inherit them."""


def upgrade_weight_key(module: nn.Module, key: str) -> str:
    """Return the key in ``module.state_dict()`` for a stored ``key``. Current and unknown keys are unchanged."""
    name, separator, remainder = key.partition(".")
    if not separator:
        return key
    children = module._modules
    if name not in children:
        name = _find_current_name(type(module), name)
    child = children.get(name)
    return key if child is None else f"{name}.{upgrade_weight_key(child, remainder)}"


def upgrade_weight_keys(module: nn.Module, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a stored ``state_dict`` of ``module`` under the current keys."""
    return {upgrade_weight_key(module, key): weight for key, weight in state_dict.items()}


def upgrade_keys_on_load(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Upgrade the keys under ``prefix`` in place. Pass this function to ``register_load_state_dict_pre_hook``."""
    for key in list(state_dict):
        if key.startswith(prefix):
            state_dict[prefix + upgrade_weight_key(module, key.removeprefix(prefix))] = state_dict.pop(key)


def _find_current_name(module_class: type, stored_name: str) -> str:
    for base in module_class.__mro__:
        # The scheme registry imports the package conditioners under an alias.
        module_name = base.__module__.replace("ioi_conditioners.", "conditioners.")
        renames = RENAMED_SUBMODULES.get(f"{module_name}.{base.__qualname__}", {})
        if stored_name in renames:
            return renames[stored_name]
    return stored_name
