"""Locate, validate, fingerprint and load a backbone in diffusers' layout, from a directory or the Hugging Face Hub."""

import copy
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ioi_lightning.backbone.family import AutoencoderType, BackboneFamily
from ioi_lightning.backbone.registry import FAMILIES, PLUGINS_VARIABLE, load_descriptors
from ioi_lightning.config.settings import DataSettings
from ioi_lightning.errors import InputError
from ioi_lightning.recordings.provenance import SEEN_EPISODES_FILE, SeenEpisodes, read_seen_episodes
from ioi_lightning.runtime.files import read_json, require_file
from ioi_lightning.storage import cache, hub
from ioi_lightning.storage.exports import ADAPTATION_FILE

if TYPE_CHECKING:
    from ioi_lightning.backbone.autoencoder import Autoencoder

_HUB_IDS = ", ".join(hub_id for family in FAMILIES for hub_id in family.hub_ids)
_HINT = f"Use {_HUB_IDS}, or a directory with the same layout."


@dataclass(frozen=True)
class LatentGeometry:
    """The downsampling factors from video to latents, and from latents to tokens."""

    temporal_stride: int
    """Video frames per latent frame."""
    spatial_stride: int
    """Pixels per side of a latent cell."""
    patch_size: int
    """Latent cells per side of a token."""
    channels: int
    """The number of latent channels."""

    def count_latent_frames(self, frame_count: int) -> int:
        """Return the number of latent frames that encode ``frame_count`` consecutive video frames."""
        return 1 + (frame_count - 1) // self.temporal_stride

    def get_latent_shape(self, data: DataSettings) -> tuple[int, int, int]:
        """Return the (F, h, w) of a clip's latents, including its memory frames."""
        latent_frame_count = data.memory + self.count_latent_frames(data.history + data.future)
        height, width = data.size
        return latent_frame_count, height // self.spatial_stride, width // self.spatial_stride

    def get_control_frame_indices(self, data: DataSettings) -> list[int]:
        """Return the frame indices with which a clip's vector controls are gathered for a scheme.

        Each memory frame and the first history frame is encoded separately. All but the first of these are repeated
        ``temporal_stride`` times, so that the clip aligns with its latent frames as one continuous video would.
        """
        repeated_indices = [index for index in range(1, data.memory + 1) for _ in range(self.temporal_stride)]
        return [0, *repeated_indices, *range(data.memory + 1, data.memory + data.history + data.future)]

    def validate_clip_shape(self, size: tuple[int, int], history: int, future: int) -> None:
        """Raise ``InputError`` for a frame size or count that the autoencoder or transformer would silently crop."""
        token_size = self.spatial_stride * self.patch_size
        if any(length % token_size for length in size):
            nearest_size = [max(token_size, round(length / token_size) * token_size) for length in size]
            raise InputError(
                f"data.size is {list(size)}, but this backbone needs multiples of {token_size}. Try {nearest_size}."
            )
        for key, frame_count, grouped_count in (("history", history, history - 1), ("future", future, future)):
            if remainder := grouped_count % self.temporal_stride:
                lower_count = frame_count - remainder
                valid_counts = [str(count) for count in (lower_count, lower_count + self.temporal_stride) if count]
                raise InputError(
                    f"data.{key} is {frame_count}, but the autoencoder would drop frames: after the first, it encodes "
                    f"them in groups of {self.temporal_stride}. Use {' or '.join(valid_counts)}."
                )


class BackboneSource:
    """The files of a pretrained or small backbone. Construction reads only configs; weights are downloaded on demand.

    Args:
        name: A directory, or a hub id with an optional ``@revision``.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_on_hub = hub.is_hub_id(name)
        if self.is_on_hub:
            self.directory = hub.download_snapshot(name, ["*config.json", "model_index.json", SEEN_EPISODES_FILE])
        else:
            self.directory = Path(name).expanduser()
        if not self.directory.is_dir():
            raise InputError(f"The backbone {name} is neither a directory nor a hub id. {_HINT}")

        self.config = self._read_config("transformer/config.json")
        vae_config = self._read_config("vae/config.json")
        scheduler_config = self._read_config("scheduler/scheduler_config.json")
        self.flow_shift = float(scheduler_config.get("flow_shift", scheduler_config.get("shift", 1.0)))
        self.noise_schedule: float | tuple[float, float] = self.flow_shift
        """The shift of the sampler's flow times, or the minimum and maximum of its Karras sigmas."""
        if scheduler_config.get("use_karras_sigmas") and scheduler_config.get("sigma_max"):
            self.noise_schedule = scheduler_config["sigma_min"], scheduler_config["sigma_max"]
        self.has_text_encoder = (self.directory / "text_encoder/config.json").exists()
        adaptation_path = self.directory / ADAPTATION_FILE
        self.adaptation_path = adaptation_path if adaptation_path.exists() else None
        """A file of LoRA factors, which are merged into the transformer on loading."""

        self.family = self._find_descriptor(load_descriptors(BackboneFamily), self.config, "transformer")
        self.autoencoder_type = self._find_descriptor(load_descriptors(AutoencoderType), vae_config, "VAE")
        vae_config = {**self.autoencoder_type.config_defaults, **vae_config}
        if missing_keys := sorted({"scale_factor_temporal", "scale_factor_spatial", "z_dim"} - vae_config.keys()):
            self._raise_unsupported(f"neither its VAE's config nor config_defaults has {missing_keys[0]}")
        self._vae_config = vae_config
        self.is_embedded = self.autoencoder_type.is_embedded
        """Whether it was pre-trained locally, so that exports contain a copy of its weights."""
        self.has_refiner = self.autoencoder_type.has_refiner(vae_config)
        if cause := self.family.find_incompatibility(self.directory, self.config, vae_config["z_dim"]):
            self._raise_unsupported(cause)
        if cause := self.autoencoder_type.find_incompatibility(vae_config):
            self._raise_unsupported(cause)
        patch_size = self.config["patch_size"]
        if not isinstance(patch_size, int) and (patch_size[0] != 1 or patch_size[1] != patch_size[2]):
            self._raise_unsupported(f"its patch size is {patch_size}")
        self.geometry = LatentGeometry(
            temporal_stride=vae_config["scale_factor_temporal"],
            spatial_stride=vae_config["scale_factor_spatial"],
            patch_size=patch_size if isinstance(patch_size, int) else patch_size[1],
            channels=vae_config["z_dim"],
        )

    @property
    def text_width(self) -> int:
        """The width of the text embeddings that the transformer takes."""
        return self.config[self.family.text_width_key]

    @property
    def is_downloaded(self) -> bool:
        """Whether the transformer's weights are on disk."""
        return any((self.directory / "transformer").glob("*.safetensors"))

    @cached_property
    def seen_episodes(self) -> SeenEpisodes | None:
        """The episodes used in pre-training and adaptation, or None if either of them has no record."""
        artifact = f"the backbone {Path(self.name).name}"
        directories = [self.directory] if self.is_embedded else []
        if self.adaptation_path:
            directories.append(self.adaptation_path.parent)
        records = [read_seen_episodes(directory, artifact) for directory in directories]
        if not all(records):
            return None
        return SeenEpisodes.merge(filter(None, records)).replace(artifact=artifact)

    @property
    def encoder_digest(self) -> str:
        """A digest of the autoencoder's files on which latents depend."""
        autoencoder_type = self.autoencoder_type
        if not autoencoder_type.list_encoder_files:
            return add_plugin_identities(self.compute_digest("vae"), autoencoder_type)
        paths = autoencoder_type.list_encoder_files(self.download("vae") / "vae")
        config_values = [self._vae_config[key] for key in autoencoder_type.encoder_config_keys]
        digest = cache.compute_digest(cache.digest_files(paths), astuple(self.geometry), *config_values)
        return add_plugin_identities(digest, autoencoder_type)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the transformer, autoencoder and adaptation. Exports and checkpoints are checked against it."""
        base_digest = self.compute_digest("transformer", "vae")
        if not self.adaptation_path:
            return base_digest
        return cache.compute_digest(base_digest, cache.digest_files([self.adaptation_path]))

    @cached_property
    def identity(self) -> str:
        """A digest of ``fingerprint``, the text encoder and any plug-in. It does not depend on the hub commit."""
        text_encoder_digest = self.compute_digest("text_encoder") if self.has_text_encoder else False
        digest = cache.compute_digest(self.fingerprint, text_encoder_digest)
        return add_plugin_identities(digest, self.family, self.autoencoder_type)

    def with_adaptation(self, path: str | Path) -> BackboneSource:
        """Return this backbone with the adaptation file ``path``, or unchanged if ``path`` is the empty string."""
        if not path:
            return self
        adapted = copy.copy(self)
        adapted.adaptation_path = require_file(Path(path))
        for cached_name in ("fingerprint", "identity", "seen_episodes"):
            vars(adapted).pop(cached_name, None)
        return adapted

    def supports_history(self, data: DataSettings) -> bool:
        """Return whether the backbone was trained to continue ``data.history + data.memory`` clean frames."""
        if self.is_embedded or self.adaptation_path:
            return True
        return not data.memory and data.history in self.family.list_history_lengths(self.directory)

    def download(self, *subdirectories: str) -> Path:
        """Download ``subdirectories`` if the backbone is on the hub, and return its directory."""
        if self.is_on_hub:
            patterns = [f"{subdirectory}/*" for subdirectory in subdirectories]
            hub.download_snapshot(self.name, patterns, revision=self.directory.name)
        return self.directory

    def download_all(self) -> None:
        """Download every component that a run loads."""
        text_subdirectories = ("text_encoder", "tokenizer") if self.has_text_encoder else ()
        self.download("transformer", "vae", *text_subdirectories)

    def compute_digest(self, *subdirectories: str) -> str:
        """Return a digest of the config and weight files in ``subdirectories``, downloading them if necessary."""
        root = self.download(*subdirectories)
        paths = []
        for subdirectory in subdirectories:
            directory = root / subdirectory
            weight_paths = sorted(directory.glob("*.safetensors"))
            if not weight_paths:
                raise InputError(
                    f"{directory} contains no .safetensors weights. Complete the download; pickle files are not read."
                )
            paths += [require_file(path) for path in [directory / "config.json", *weight_paths]]
        return cache.digest_files(paths)

    def load_transformer(self, use_bfloat16: bool = False) -> Any:
        """Load the frozen diffusers transformer, with the adaptation merged.

        With ``use_bfloat16``, only the layers that diffusers keeps in float32 stay so, such as Wan's time embedding.
        """
        import torch

        from ioi_lightning.backbone.adaptation import merge_adaptation

        directory = self.download("transformer") / "transformer"
        dtype = torch.bfloat16 if use_bfloat16 else torch.float32
        with _translate_read_errors(directory):
            model = self.family.get_model_class().from_pretrained(directory, torch_dtype=dtype, use_safetensors=True)
        model.requires_grad_(False)
        if self.adaptation_path:
            with _translate_read_errors(self.adaptation_path.parent):
                merge_adaptation(model, self.adaptation_path)
        return model

    def load_autoencoder(self) -> Autoencoder:
        """Load the frozen autoencoder."""
        directory = self.download("vae") / "vae"
        with _translate_read_errors(directory):
            return self.autoencoder_type.load(directory)

    def build_meta_autoencoder(self) -> Autoencoder:
        """Return the autoencoder on the meta device, to count its FLOPs."""
        import torch

        if not self.autoencoder_type.build_untrained:
            return self.load_autoencoder().to("meta")
        with torch.device("meta"):
            return self.autoencoder_type.build_untrained(self._vae_config)

    def copy_to(self, directory: Path) -> BackboneSource:
        """Atomically copy the files that cannot be downloaded again, a small backbone or an adaptation.

        An existing ``directory`` is not modified, and must contain the same backbone. Returns the copy.
        """
        if not directory.exists():
            self._copy_files(directory)
        if self.is_embedded:
            copied = BackboneSource(str(directory))
        else:
            copied = self.with_adaptation(directory / ADAPTATION_FILE)
        if copied.fingerprint != self.fingerprint:
            raise InputError(f"{directory} contains another backbone. Move it, or choose another directory.")
        return copied

    def _copy_files(self, directory: Path) -> None:
        temp_path = directory.with_name(f".part-{uuid.uuid4().hex[:8]}")
        try:
            temp_path.mkdir(parents=True)
            if self.is_embedded:
                for subdirectory in ("transformer", "vae", "scheduler"):
                    shutil.copytree(
                        self.directory / subdirectory, temp_path / subdirectory, copy_function=shutil.copyfile
                    )
            if self.adaptation_path:
                shutil.copyfile(self.adaptation_path, temp_path / ADAPTATION_FILE)
            if self.seen_episodes:
                self.seen_episodes.replace(artifact="").write(temp_path / SEEN_EPISODES_FILE)
            temp_path.rename(directory)
        except OSError:
            if not directory.exists():  # Otherwise a concurrent process has completed the copy.
                raise
        finally:
            shutil.rmtree(temp_path, ignore_errors=True)

    def _read_config(self, relative_path: str) -> dict[str, Any]:
        path = self.directory / relative_path
        if not path.exists():
            raise InputError(
                f"The backbone {self.name} has no {relative_path}, so it is not in diffusers' layout. {_HINT}"
            )
        return read_json(path)

    def _find_descriptor[T](self, registry: dict[str, T], config: dict[str, Any], component: str) -> T:
        class_name = config.get("_class_name")
        if class_name not in registry:
            self._raise_unsupported(f"its {component} is a {class_name}, which no file in {PLUGINS_VARIABLE} adds")
        return registry[class_name]

    def _raise_unsupported(self, cause: str) -> NoReturn:
        raise InputError(f"The backbone {self.name} is not supported: {cause}. {_HINT}")


def add_plugin_identities(key: str, *descriptors: BackboneFamily | AutoencoderType) -> str:
    """Return a cache key that also covers the source of the ``descriptors`` that are plug-ins, or else ``key``."""
    identities = [descriptor.plugin_identity for descriptor in descriptors if descriptor.plugin_identity]
    return cache.compute_digest(key, identities) if identities else key


@contextmanager
def _translate_read_errors(directory: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, SafetensorError, UnicodeDecodeError) as error:
        raise InputError(f"The weights in {directory} are missing or damaged. Copy or download them again.") from error
