"""Create the untrained components of the small backbone."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from ioi_lightning.backbone.tiny.autoencoder import PatchAutoencoder
from ioi_lightning.config.settings import TinyBackboneSettings


def get_transformer_config(settings: TinyBackboneSettings) -> dict[str, Any]:
    """Return the keyword arguments of ``WanTransformer3DModel``."""
    return {
        "patch_size": (1, 1, 1),
        "num_attention_heads": settings.heads,
        "attention_head_dim": settings.head_size,
        "in_channels": settings.codec_channels,
        "out_channels": settings.codec_channels,
        "text_dim": 8,
        "freq_dim": 64,
        "ffn_dim": settings.ffn_width,
        "num_layers": settings.layers,
    }


def fit_patch_autoencoder(settings: TinyBackboneSettings, clips: Iterable[torch.Tensor]) -> PatchAutoencoder:
    """Fit the autoencoder's PCA basis to uint8 ``clips`` (T, H, W, 3). The result has no trained networks."""
    return PatchAutoencoder.fit(
        clips, settings.codec_frames, settings.codec_pixels, settings.codec_channels, settings.codec_chroma
    )


def build_meta_autoencoder(settings: TinyBackboneSettings) -> PatchAutoencoder:
    """Return the autoencoder of ``settings`` on the meta device, without its refiner."""
    networks_width = settings.codec_width if settings.codec_steps or settings.bundled else 0
    with torch.device("meta"):
        return PatchAutoencoder.build_untrained(
            settings.codec_frames, settings.codec_pixels, settings.codec_channels, networks_width
        )


def save_untrained_transformer(settings: TinyBackboneSettings, directory: Path) -> None:
    """Write a deterministically initialized transformer and its scheduler config, in diffusers' layout."""
    from diffusers import WanTransformer3DModel

    (directory / "scheduler").mkdir(parents=True, exist_ok=True)
    (directory / "scheduler/scheduler_config.json").write_text(json.dumps({"flow_shift": settings.shift}))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        transformer: Any = WanTransformer3DModel(**get_transformer_config(settings))
    # adaLN-Zero, as in DiT: each block starts as the identity, and the output as zero.
    text_projections = [block.attn2.to_out[0] for block in transformer.blocks]
    for layer in (transformer.proj_out, transformer.condition_embedder.time_proj, *text_projections):
        torch.nn.init.zeros_(layer.weight)
        torch.nn.init.zeros_(layer.bias)
    transformer.save_pretrained(directory / "transformer")
