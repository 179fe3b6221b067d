"""The descriptor of Cosmos-Predict2.5's transformer. Its VAE is Wan 2.1's."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ioi_lightning.backbone.family import BackboneFamily, Config

if TYPE_CHECKING:
    from numpy import ndarray

    from ioi_lightning.backbone.adapter import Backbone


def _build_adapter(transformer: Any) -> Backbone:
    from ioi_lightning.backbone.cosmos.adapter import CosmosBackbone

    return CosmosBackbone(transformer)


def _load_text_encoder(directory: Path, device: str) -> Callable[[str], ndarray]:
    from ioi_lightning.backbone.cosmos.text_encoder import TextEncoder

    return TextEncoder(directory, device, COSMOS.text_length)


def _find_incompatibility(directory: Path, config: Config, latent_channels: int) -> str | None:
    if not config.get("use_crossattn_projection") or config["extra_pos_embed_type"]:
        return "it is an earlier Cosmos than Predict2.5, which scales its inputs and outputs differently"
    if config.get("img_context_dim_in") or config.get("controlnet_block_every_n"):
        return "it is a Cosmos-Transfer, which requires a ControlNet"
    channels = config["in_channels"], config["out_channels"]
    if channels != (latent_channels + 1, latent_channels) or not config["concat_padding_mask"]:
        return "its inputs are not the VAE's latents, a history mask and a padding mask"
    return None


COSMOS = BackboneFamily(
    class_name="CosmosTransformer3DModel",
    hub_ids=("nvidia/Cosmos-Predict2.5-2B@diffusers/base/post-trained",),
    build_adapter=_build_adapter,
    find_incompatibility=_find_incompatibility,
    list_history_lengths=lambda directory: (1, 5),
    load_text_encoder=_load_text_encoder,
    text_width_key="text_embed_dim",
    text_length=512,
    text_components=("text_encoder", "transformer"),
    has_zero_text_padding=False,
    build_test_config=lambda channels: {
        "in_channels": channels + 1,
        "out_channels": channels,
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "num_layers": 4,
        "mlp_ratio": 1.5,
        "text_embed_dim": 8,
        "adaln_lora_dim": 8,
        "rope_scale": (1.0, 3.0, 3.0),
        "extra_pos_embed_type": None,
        "use_crossattn_projection": True,
        "crossattn_proj_in_channels": 32,
        "encoder_hidden_states_channels": 8,
    },
    revisions=("COSMOS",),
    license_note=(
        "Cosmos is under the NVIDIA Open Model License, which asks for a guardrail and for the credit 'Built on NVIDIA "
        "Cosmos'. This package does not run NVIDIA's guardrail. Read the license before you use or share the results."
    ),
)
