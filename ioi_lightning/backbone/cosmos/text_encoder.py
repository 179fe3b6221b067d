"""Cosmos-Predict2.5's text encoder, which is a Qwen2.5-VL."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoTokenizer, Qwen2_5_VLForConditionalGeneration

from ioi_lightning.errors import InputError

_SYSTEM_PROMPT = "You are a helpful assistant who will provide prompts to an image generator."
"""The system message with which the transformer was trained."""
_PROJECTION_KEY = "crossattn_proj.0.weight"


class TextEncoder:
    """Maps a prompt to its (``length``, width) embedding. The padding rows are kept, because they all differ.

    The result is multiplied by the weight of the transformer's ``crossattn_proj``, which makes it 98 times smaller.
    """

    def __init__(self, directory: Path, device: str, length: int) -> None:
        dtype = torch.float32 if torch.device(device).type == "cpu" else torch.bfloat16
        encoder: Any = Qwen2_5_VLForConditionalGeneration.from_pretrained(
            directory / "text_encoder", dtype=dtype, use_safetensors=True
        )
        self._encoder = encoder.model.to(device)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(directory / "tokenizer")
        self._projection = _read_projection(directory / "transformer").to(device, torch.float32)
        self._length = length

    @torch.no_grad()
    def __call__(self, prompt: str) -> np.ndarray:
        texts = {"system": _SYSTEM_PROMPT, "user": prompt}
        messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in texts.items()]
        input_ids = self._tokenizer.apply_chat_template(
            messages,
            max_length=self._length,
            truncation=True,
            padding="max_length",
            return_tensors="pt",
            return_dict=False,
        )
        # As in training, the padding is not masked.
        outputs = self._encoder(input_ids.to(self._projection.device), output_hidden_states=True)
        layers = torch.stack(outputs.hidden_states[1:], 2)[0].float()  # tokens layers width
        std, mean = torch.std_mean(layers, -1, keepdim=True)
        features = ((layers - mean) / (std + 1e-8)).flatten(1)
        return (features @ self._projection.T).cpu().numpy()


def _read_projection(directory: Path) -> Tensor:
    for path in sorted(directory.glob("*.safetensors")):
        with safe_open(path, "pt") as weights:
            if _PROJECTION_KEY in weights.keys():  # noqa: SIM118
                return weights.get_tensor(_PROJECTION_KEY)
    raise InputError(f"The weights in {directory} lack {_PROJECTION_KEY}. Copy or download them again.")
