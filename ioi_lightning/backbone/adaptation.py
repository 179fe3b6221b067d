"""Save and merge a backbone's adaptation: LoRA factors that teach it to continue clean history frames."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from ioi_lightning.backbone.adapter import Backbone
from ioi_lightning.errors import InputError

_LORA_A_SUFFIX = ".lora_A.default.weight"
_LORA_B_SUFFIX = ".lora_B.default.weight"


def save_adaptation(backbone: Backbone, path: Path) -> None:
    """Save the LoRA factors of ``backbone`` as safetensors. No scale is stored, because alpha equals the rank."""
    factors = {
        key: weight.cpu().contiguous()
        for key, weight in backbone.get_diffusers_state_dict().items()
        if key.endswith((_LORA_A_SUFFIX, _LORA_B_SUFFIX))
    }
    save_file(factors, path)


@torch.no_grad()
def merge_adaptation(transformer: Any, path: Path) -> None:
    """Add the products of the LoRA factors in ``path`` to the weights of a diffusers ``transformer``, in place."""
    factors = load_file(path)
    layer_names = [key.removesuffix(_LORA_A_SUFFIX) for key in factors if key.endswith(_LORA_A_SUFFIX)]
    try:
        for name in layer_names:
            weight = transformer.get_submodule(name).weight
            merged = torch.addmm(weight.float(), factors[name + _LORA_B_SUFFIX], factors[name + _LORA_A_SUFFIX])
            weight.data = merged.to(weight.dtype)
    except AttributeError, KeyError, RuntimeError:
        raise InputError(f"{path} adapts another backbone. Pass the backbone that the model was trained on.") from None
