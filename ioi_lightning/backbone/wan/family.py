"""The descriptors of Wan's transformer and VAE."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ioi_lightning.backbone.family import AutoencoderType, BackboneFamily, Config
from ioi_lightning.runtime.files import read_json

if TYPE_CHECKING:
    from numpy import ndarray

    from ioi_lightning.backbone.adapter import Backbone
    from ioi_lightning.backbone.autoencoder import Autoencoder


def _build_adapter(transformer: Any) -> Backbone:
    from ioi_lightning.backbone.wan.adapter import WanBackbone

    return WanBackbone(transformer)


def _load_autoencoder(directory: Path) -> Autoencoder:
    from diffusers import AutoencoderKLWan

    from ioi_lightning.backbone.wan.autoencoder import WanAutoencoder

    return WanAutoencoder(AutoencoderKLWan.from_pretrained(directory, use_safetensors=True))


def _build_untrained_autoencoder(config: Config) -> Autoencoder:
    from diffusers import AutoencoderKLWan

    from ioi_lightning.backbone.wan.autoencoder import WanAutoencoder

    return WanAutoencoder(AutoencoderKLWan.from_config(dict(config)))


def _load_text_encoder(directory: Path, device: str) -> Callable[[str], ndarray]:
    from ioi_lightning.backbone.wan.text_encoder import TextEncoder

    return TextEncoder(directory, device, WAN.text_length)


def _find_transformer_incompatibility(directory: Path, config: Config, latent_channels: int) -> str | None:
    if (directory / "transformer_2").exists():
        return "it is a mixture of two transformers"
    if config.get("image_dim") or config["in_channels"] != latent_channels:
        return "it requires inputs other than the VAE's latents, as image-to-video checkpoints do"
    return None


def _find_autoencoder_incompatibility(config: Config) -> str | None:
    if len(config["latents_mean"]) == len(config["latents_std"]) == config["z_dim"]:
        return None
    return "its VAE's latents_mean and latents_std do not have one entry per channel"


def _list_history_lengths(directory: Path) -> tuple[int, ...]:
    """Return one frame for TI2V checkpoints, and nothing for text-to-video ones."""
    index_path = directory / "model_index.json"
    return (1,) if index_path.exists() and read_json(index_path).get("expand_timesteps") else ()


WAN = BackboneFamily(
    class_name="WanTransformer3DModel",
    hub_ids=("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "Wan-AI/Wan2.2-TI2V-5B-Diffusers"),
    build_adapter=_build_adapter,
    find_incompatibility=_find_transformer_incompatibility,
    list_history_lengths=_list_history_lengths,
    load_text_encoder=_load_text_encoder,
    text_width_key="text_dim",
    text_length=512,
    build_test_config=lambda channels: {
        "num_attention_heads": 2,
        "attention_head_dim": 16,
        "in_channels": channels,
        "out_channels": channels,
        "text_dim": 8,
        "freq_dim": 16,
        "ffn_dim": 48,
        "num_layers": 4,
    },
    revisions=("WAN_TRANSFORMER",),
)

WAN_AUTOENCODER = AutoencoderType(
    class_name="AutoencoderKLWan",
    load=_load_autoencoder,
    build_untrained=_build_untrained_autoencoder,
    config_defaults={"scale_factor_temporal": 4, "scale_factor_spatial": 8, "z_dim": 16},
    find_incompatibility=_find_autoencoder_incompatibility,
    # Checkpoints that share this VAE have config files from different diffusers releases, so the file is not hashed.
    list_encoder_files=lambda directory: sorted(directory.glob("*.safetensors")),
    encoder_config_keys=("latents_mean", "latents_std"),
    encoder_revisions=("WAN_ENCODER",),
    decoder_revisions=("WAN_DECODER",),
)
