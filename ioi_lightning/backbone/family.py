"""Descriptors of transformer and autoencoder architectures. Their functions import torch lazily, for fast startup."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy import ndarray

    from ioi_lightning.backbone.adapter import Backbone
    from ioi_lightning.backbone.autoencoder import Autoencoder

type Config = Mapping[str, Any]


@dataclass(frozen=True)
class BackboneFamily:
    """A transformer architecture and its text encoder."""

    class_name: str
    """The diffusers class, as ``_class_name`` in ``transformer/config.json``."""
    build_adapter: Callable[[Any], Backbone]
    """Wraps the diffusers model. The adapter defines the timestep and history convention, and the LoRA targets."""
    load_text_encoder: Callable[[Path, str], Callable[[str], ndarray]]
    """Given a directory and a device, returns a function from a prompt to its (tokens, width) unpadded embedding."""
    text_width_key: str
    """The key of that width in the transformer config."""
    text_length: int
    """The length to which embeddings are padded with zeros."""
    text_components: tuple[str, ...] = ("text_encoder",)
    """The subdirectories whose weights determine a prompt's embedding."""
    has_zero_text_padding: bool = True
    """Whether an embedding is as long as its prompt. Otherwise it always has ``text_length`` distinct rows."""
    list_history_lengths: Callable[[Path], tuple[int, ...]] = lambda directory: ()
    """Returns the numbers of clean frames that the backbone in a directory was trained to continue."""
    find_incompatibility: Callable[[Path, Config, int], str | None] = lambda directory, config, channels: None
    """Given a backbone's directory, transformer config and latent channel count, returns why it is unsupported."""
    build_test_config: Callable[[int], Config] | None = None
    """Given a latent channel count, returns the config of a tiny transformer on which ``ioi check`` runs schemes."""
    hub_ids: tuple[str, ...] = ()
    """Supported checkpoints, which error messages suggest."""
    license_note: str = ""
    """A warning for the reports of runs on this family."""
    revisions: tuple[str, ...] = ()
    """The names in ``storage.revisions`` that cover the results of the adapter and the text encoder."""
    plugin_identity: str = ""
    """The digest of the source of a plug-in that defines this descriptor. The registry sets it."""

    def count_text_tokens(self, prompt_token_count: int) -> int:
        """Return the number of distinct, non-zero rows in the embedding of a prompt with this many tokens."""
        return min(prompt_token_count, self.text_length - 1) if self.has_zero_text_padding else self.text_length

    def get_model_class(self) -> Any:
        """Return the diffusers class named ``class_name``."""
        import diffusers

        return getattr(diffusers, self.class_name)


@dataclass(frozen=True)
class AutoencoderType:
    """An autoencoder architecture. Any family can use it, if the channel counts agree."""

    class_name: str
    """``_class_name`` in ``vae/config.json``."""
    load: Callable[[Path], Autoencoder]
    """Loads the ``vae`` directory."""
    build_untrained: Callable[[Config], Autoencoder] | None = None
    """Builds it from its config, so that FLOPs are counted without a download. By default, ``load`` is used."""
    config_defaults: Config = field(default_factory=dict)
    """Values of ``scale_factor_temporal``, ``scale_factor_spatial`` and ``z_dim``, for configs that omit them."""
    find_incompatibility: Callable[[Config], str | None] = lambda config: None
    """Returns why a config is unsupported."""
    is_embedded: bool = False
    """Whether its backbone is pre-trained locally. That cannot be downloaded, so exports contain a copy."""
    has_refiner: Callable[[Config], bool] = lambda config: False
    """Returns whether it has a refiner for ``model.polish_steps`` to fine-tune."""
    list_encoder_files: Callable[[Path], list[Path]] | None = None
    """Returns the files in ``vae`` on which latents depend. By default they depend on all."""
    encoder_config_keys: tuple[str, ...] = ()
    """With ``list_encoder_files``, the config keys on which latents depend, apart from the strides and channels."""
    encoder_revisions: tuple[str, ...] = ()
    """The names in ``storage.revisions`` that cover encoding."""
    decoder_revisions: tuple[str, ...] = ()
    """The names in ``storage.revisions`` that cover decoding."""
    plugin_identity: str = ""
    """The digest of the source of a plug-in that defines this descriptor. The registry sets it."""
