"""Wan's UMT5 text encoder."""

import html
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, UMT5EncoderModel


class TextEncoder:
    """Maps a prompt to its (tokens, width) embedding, truncated to ``max_length`` and without padding rows."""

    def __init__(self, directory: Path, device: str, max_length: int) -> None:
        dtype = torch.float32 if torch.device(device).type == "cpu" else torch.bfloat16
        encoder: Any = UMT5EncoderModel.from_pretrained(directory / "text_encoder", dtype=dtype, use_safetensors=True)
        # Some releases of transformers 5 initialise a separate embedding table, since Wan's config says "untied".
        encoder.encoder.embed_tokens = encoder.shared
        self.encoder = encoder.to(device)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(directory / "tokenizer")
        self._max_length = max_length

    @torch.no_grad()
    def __call__(self, prompt: str) -> np.ndarray:
        # diffusers cleans prompts in the same way, but also applies ftfy if that happens to be installed.
        cleaned_prompt = " ".join(html.unescape(html.unescape(prompt)).split())
        inputs = self._tokenizer(
            cleaned_prompt, padding="max_length", max_length=self._max_length, truncation=True, return_tensors="pt"
        ).to(self.encoder.device)
        rows = self.encoder(inputs.input_ids, inputs.attention_mask).last_hidden_state
        return rows[inputs.attention_mask.bool()].float().cpu().numpy()
