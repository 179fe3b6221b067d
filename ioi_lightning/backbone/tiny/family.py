"""The descriptors of the small backbone. Their strings are stored in ``vae/config.json`` and in file names."""

from pathlib import Path
from typing import TYPE_CHECKING

from ioi_lightning.backbone.family import AutoencoderType, Config
from ioi_lightning.backbone.wan.family import WAN

if TYPE_CHECKING:
    from ioi_lightning.backbone.autoencoder import Autoencoder


def _load_autoencoder(directory: Path) -> Autoencoder:
    from ioi_lightning.backbone.tiny.autoencoder import PatchAutoencoder

    return PatchAutoencoder.load(directory)


def _build_untrained_autoencoder(config: Config) -> Autoencoder:
    from ioi_lightning.backbone.tiny.autoencoder import PatchAutoencoder

    strides = config["scale_factor_temporal"], config["scale_factor_spatial"]
    return PatchAutoencoder.build_untrained(*strides, config["z_dim"], config.get("networks_width", 0))


def _list_encoder_files(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("*.safetensors") if path.stem != "restorer")


TINY_FAMILY = WAN

PATCH_AUTOENCODER = AutoencoderType(
    class_name="PatchCodec",
    load=_load_autoencoder,
    build_untrained=_build_untrained_autoencoder,
    is_embedded=True,
    has_refiner=lambda config: "restorer_width" in config,
    list_encoder_files=_list_encoder_files,
)
