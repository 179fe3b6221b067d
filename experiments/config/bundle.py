"""Load the small backbone that is bundled with the package, and decide whether a run may use it.

``ioi pretrain --preset bundle --out DIR`` reproduces it.
"""

from functools import cache

from experiments.config import RunConfig, load_preset
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.backbone.tiny.initialization import get_transformer_config
from ioi_lightning.config.settings import DataSettings, TinyBackboneSettings
from ioi_lightning.errors import InputError
from ioi_lightning.storage.exports import BACKBONE_DIRECTORY, DEMO_DIRECTORY

BUNDLED_BACKBONE_DIRECTORY = DEMO_DIRECTORY / BACKBONE_DIRECTORY

_ARCHITECTURE_FIELDS = {
    "codec_frames",
    "codec_pixels",
    "codec_channels",
    "codec_chroma",
    "codec_width",
    "restorer_width",
    "history",
}
"""The fields of ``backbone.small`` that must match the bundled backbone's, in addition to the transformer's config."""

_load_cached_preset = cache(load_preset)


@cache
def load_bundled_backbone() -> BackboneSource:
    """Return the bundled backbone."""
    return BackboneSource(str(BUNDLED_BACKBONE_DIRECTORY))


def is_usable_for_initialization(config: RunConfig) -> bool:
    """Return whether the bundled backbone is enabled, matches the architecture, and saw no held-out data."""
    return not config.backbone.pretrained and _find_incompatibility(config) is None


def is_usable_without_finetuning(config: RunConfig) -> bool:
    """Return whether the run uses the bundled backbone unchanged.

    It does if ``backbone.small.steps`` is 0, or if the run has the pre-training settings of the ``cpu`` preset and
    clips like those that the backbone was trained on.
    """
    small = config.backbone.small
    if not small.steps:
        return True
    if not is_usable_for_initialization(config) or small != _load_cached_preset("cpu").backbone.small:
        return False
    return _get_clip_format(config.data) == _get_clip_format(_load_cached_preset("bundle").data)


def check_bundled_backbone(config: RunConfig) -> None:
    """Raise ``InputError`` if ``config`` disables pre-training but cannot use the bundled backbone."""
    if config.backbone.pretrained or config.backbone.small.steps:
        return
    if cause := _find_incompatibility(config):
        raise InputError(
            f"backbone.small.steps=0 requires the bundled backbone, which {cause}. Set backbone.small.steps > 0."
        )


def _find_incompatibility(config: RunConfig) -> str | None:
    """Return why ``config`` cannot use the bundled backbone, as a verb phrase, or None if it can."""
    small = config.backbone.small
    if not small.bundled:
        return "is disabled by backbone.small.bundled=false"
    bundled = _load_cached_preset("bundle")
    if _get_architecture(small) != _get_architecture(bundled.backbone.small):
        return "has a different architecture than backbone.small specifies"
    if not config.data.is_simulated:
        return None
    if seen_tasks := sorted(set(config.data.split.test_tasks) & set(bundled.data.sim.tasks)):
        return f"was trained on data.split.test_tasks={seen_tasks}"
    seen_episodes = bundled.data.sim.episode_numbers
    run_episodes = config.data.sim.episode_numbers
    if run_episodes.start < seen_episodes.stop and seen_episodes.start < run_episodes.stop:
        return f"was trained on the episodes {seen_episodes.start} to {seen_episodes.stop - 1}, which overlap data.sim"
    return None


def _get_architecture(small: TinyBackboneSettings) -> object:
    return get_transformer_config(small), small.model_dump(include=_ARCHITECTURE_FIELDS)


def _get_clip_format(data: DataSettings) -> object:
    return data.path, data.size, data.history, data.future, data.memory, data.sim.appearance
