"""Encode prompts once with the backbone's text encoder, which is released before training starts."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from ioi_lightning.backbone.adapter import TextEmbedding
from ioi_lightning.backbone.source import BackboneSource, add_plugin_identities
from ioi_lightning.runtime import progress
from ioi_lightning.storage import cache, revisions

_TOKENS_FILE = "tokens.npy"

type _EncodeFunction = Callable[[str], np.ndarray]


class PromptEncoder:
    """Cache the embeddings of ``prompts`` on disk, and batch them on request.

    The text encoder is loaded on ``device`` only on a cache miss. If the backbone has none, all embeddings are zero.
    """

    def __init__(self, backbone: BackboneSource, prompts: Sequence[str], device: torch.device | str = "cpu") -> None:
        self._width = backbone.text_width
        self._padded_length = backbone.family.text_length
        self._cache_directories = _cache_embeddings(backbone, prompts, device) if backbone.has_text_encoder else {}

    def __call__(self, prompts: Sequence[str]) -> TextEmbedding:
        """Return the batched embeddings of ``prompts``, each of which must have been passed to the constructor."""
        tokens, counts = [], []
        for prompt in prompts:
            embedding = self._read_embedding(prompt)
            tokens.append(torch.cat([torch.tensor(embedding).float(), torch.zeros(1, self._width)]))
            counts.append(torch.tensor([1.0] * len(embedding) + [self._padded_length - len(embedding)]))
        return TextEmbedding(pad_sequence(tokens, batch_first=True), pad_sequence(counts, batch_first=True))

    def _read_embedding(self, prompt: str) -> np.ndarray:
        if not self._cache_directories:
            return np.zeros((0, self._width))
        return np.load(self._cache_directories[prompt] / _TOKENS_FILE)


def _cache_embeddings(backbone: BackboneSource, prompts: Sequence[str], device: torch.device | str) -> dict[str, Path]:
    """Return the cache directory of each prompt's embedding, computing those that are missing."""
    get_encoder = functools.cache(functools.partial(_load_encoder, backbone, device))
    family = backbone.family
    weights_key = add_plugin_identities(backbone.compute_digest(*family.text_components), family)
    encoder_key = revisions.apply_revisions(weights_key, "TEXT_ENCODER", *family.revisions)
    unique_prompts = dict.fromkeys(prompts)
    directories = {}
    for prompt in progress.track_progress(unique_prompts, "encoding prompts", len(unique_prompts)):
        key = cache.compute_digest((revisions.ENCODING, encoder_key), prompt)
        directories[prompt] = cache.get_or_build("texts", key, functools.partial(_write_embedding, get_encoder, prompt))
    return directories


def _load_encoder(backbone: BackboneSource, device: torch.device | str) -> _EncodeFunction:
    return backbone.family.load_text_encoder(backbone.download("text_encoder", "tokenizer"), str(device))


def _write_embedding(get_encoder: Callable[[], _EncodeFunction], prompt: str, directory: Path) -> None:
    encode = get_encoder()
    np.save(directory / _TOKENS_FILE, encode(prompt))
