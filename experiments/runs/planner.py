"""Validate a run's config against its data and backbone, before any expensive work starts."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from experiments.config import RunConfig, bundle
from experiments.config.instantiation import validate_class_spec
from experiments.config.plan import REFERENCE_ROWS, Plan, is_history_conditioned, list_controls
from experiments.stages import STAGES
from ioi_lightning.backbone.source import BackboneSource, LatentGeometry
from ioi_lightning.config.settings import (
    AdaptationSettings,
    BackboneSettings,
    DataSettings,
    ModelSettings,
    RenderSettings,
    SimSettings,
    TinyBackboneSettings,
)
from ioi_lightning.controls.base import Control
from ioi_lightning.data.auto_config import resolve_auto_settings
from ioi_lightning.data.clip_index import ClipIndex
from ioi_lightning.data.clips import check_batch_divisibility
from ioi_lightning.data.sources import get_source_settings, open_sources
from ioi_lightning.data.splits.assignment import assign_splits
from ioi_lightning.data.splits.manifest import SPLIT_NAMES, SplitManifest, SplitName
from ioi_lightning.data.splits.upstream import get_source_records
from ioi_lightning.errors import InputError
from ioi_lightning.evaluation.metric import MetricPlugin, load_metric_plugins
from ioi_lightning.models.schemes import Scheme
from ioi_lightning.recordings.concat_source import ConcatSource
from ioi_lightning.recordings.provenance import SeenEpisodes


class UnsupportedSchemeError(InputError):
    """The data lacks something that a scheme requires, such as camera calibration."""


class Planner:
    """Creates a ``Plan`` for each config, and opens each dataset and backbone only once.

    Args:
        previous_splits: Split manifests of earlier runs. Their episodes keep their splits.
        allow_download: Whether computing a run id may download the backbone.
    """

    def __init__(self, previous_splits: Sequence[SplitManifest] = (), allow_download: bool = True) -> None:
        self._previous_splits = previous_splits
        self._allow_download = allow_download
        self._open_sources = cache(open_sources)
        self._resolve_auto_settings = cache(resolve_auto_settings)
        self._open_backbone = cache(BackboneSource)
        self._load_metrics = cache(load_metric_plugins)
        self._clip_index_cache: dict[tuple[DataSettings, str | None, tuple[SeenEpisodes, ...]], ClipIndex] = {}
        self._notes: dict[str, None] = {}

    @property
    def notes(self) -> list[str]:
        """The distinct notes of all plans so far."""
        return list(self._notes)

    def open_source(self, data: DataSettings) -> ConcatSource:
        """Return the episodes that ``data`` selects."""
        return self._open_sources(get_source_settings(data))

    def __call__(
        self, config: RunConfig, split_manifest: SplitManifest | None = None, upstream: Sequence[SeenEpisodes] = ()
    ) -> Plan:
        """Validate and normalize ``config``, and return its plan.

        Args:
            split_manifest: The run's stored split. If None, a new one is assigned.
            upstream: Records of episodes not to test on, in addition to those of the backbone and the recordings.
        """
        scheme = None if config.scheme in REFERENCE_ROWS else Scheme(config.scheme, config.conditioner)
        controls = list_controls(config, scheme)
        config = config.replace(conditioner=scheme.options.to_dict() if scheme else {})
        # A reference row's warp has the recorded camera, whichever arm's config it was derived from.
        config = _reset_unused_settings(config, controls if scheme else [])
        config = config.replace(model=_normalize_head_settings(config.model, scheme))
        pretrained = self._open_backbone(config.backbone.pretrained) if config.backbone.pretrained else None
        _check_refiner_finetuning(config, pretrained)

        geometry = pretrained.geometry if pretrained else _get_small_backbone_geometry(config.backbone.small)
        size_multiple = geometry.spatial_stride * geometry.patch_size
        data = self._resolve_auto_settings(config.data, size_multiple, self.open_source)
        config = config.replace(data=data)
        if is_history_conditioned(config, pretrained) or not config.backbone.adaptation.steps:
            config = config.replace(backbone=config.backbone.replace(adaptation=AdaptationSettings()))
        geometry.validate_clip_shape(data.size, data.history, data.future)

        metrics: dict[SplitName, list[MetricPlugin]] = {
            "validation": self._load_metrics(config.metrics.validation),
            "test": self._load_metrics(config.metrics.test),
        }
        _check_trainer(config)
        bundle.check_bundled_backbone(config)
        source = self.open_source(data)
        _check_metric_requirements(config, source, metrics["validation"] + metrics["test"])
        _check_control_requirements(config, source, controls)

        records = [*upstream, *get_source_records(source, data.split.by_time)]
        if pretrained and pretrained.seen_episodes:
            records.append(pretrained.seen_episodes)
        nonempty_records = tuple(record for record in records if record and record.episodes)
        clip_index = self._get_clip_index(data, split_manifest, nonempty_records)
        if config.metrics.rollout_chunks:
            clip_index.list_rollout_clips(config.metrics.rollout_chunks)  # raises InputError if there is none
        plan = Plan(config, clip_index, scheme, metrics, pretrained, geometry, STAGES, self._allow_download)
        self._notes |= dict.fromkeys(plan.notes)
        return plan

    def _get_clip_index(
        self, data: DataSettings, stored_manifest: SplitManifest | None, upstream: tuple[SeenEpisodes, ...]
    ) -> ClipIndex:
        key = data, stored_manifest.to_json() if stored_manifest else None, upstream
        if key not in self._clip_index_cache:
            source = self.open_source(data)
            manifest = stored_manifest or assign_splits(source, data, self._previous_splits)
            clip_index = ClipIndex(source, manifest.add_upstream(upstream), data)
            if not stored_manifest:
                for split in SPLIT_NAMES:
                    clip_index.get_clips(split)  # raises InputError if the split has no clips
            self._clip_index_cache[key] = clip_index
        return self._clip_index_cache[key]


def _get_small_backbone_geometry(small: TinyBackboneSettings) -> LatentGeometry:
    return LatentGeometry(small.codec_frames, small.codec_pixels, 1, small.codec_channels)


def _check_trainer(config: RunConfig) -> None:
    trainer = config.trainer
    check_batch_divisibility(config.data.batch_size, trainer.world_size, trainer.accumulate_grad_batches)
    if trainer.world_size > 1 and trainer.strategy == "fsdp" and config.model.optimizer == "muon":
        raise InputError(
            "Muon needs whole matrices, which FSDP shards. Set model.optimizer=adamw or trainer.strategy=ddp."
        )
    for spec in trainer.callbacks:
        validate_class_spec(spec, "callbacks")
    for spec in trainer.loggers:
        validate_class_spec(spec, "loggers")


def _check_refiner_finetuning(config: RunConfig, pretrained: BackboneSource | None) -> None:
    small = config.backbone.small
    # With backbone.small.steps=0, the run uses the bundled backbone, which has a refiner.
    has_refiner = pretrained.has_refiner if pretrained else small.restorer_steps > 0 or small.steps == 0
    if not config.model.polish_steps:
        return
    if not has_refiner:
        raise InputError("model.polish_steps requires a small backbone with a refiner. Set model.polish_steps=0.")
    if config.trainer.world_size > 1:
        raise InputError("model.polish_steps requires a single device. Use one device, or set model.polish_steps=0.")


def _check_metric_requirements(config: RunConfig, source: ConcatSource, metrics: Sequence[MetricPlugin]) -> None:
    for metric in metrics:
        metric.check_clip_shape(config.data.future, config.data.size)
        if metric.needs.camera and not source.calibrated:
            raise InputError(f"The metric {metric.name} needs camera calibration. {source.calibration_problem}")


def _check_control_requirements(config: RunConfig, source: ConcatSource, controls: Sequence[type[Control]]) -> None:
    arm = Path(config.scheme).stem
    if any(control.calibrated for control in controls) and not source.calibrated:
        raise UnsupportedSchemeError(f"The arm '{arm}' needs camera calibration. {source.calibration_problem}")
    if any(control.infers_camera or control.fits_camera for control in controls) and len(source.cameras) > 1:
        raise UnsupportedSchemeError(f"The arm '{arm}' infers one camera, but the frames tile several.")


def _normalize_head_settings(model: ModelSettings, scheme: Scheme | None) -> ModelSettings:
    """Reset the head's settings that cannot affect the run, so that equivalent runs have one id."""
    defaults = ModelSettings()
    has_own_head = bool(scheme and scheme.conditioner_class.pixel_head)
    if not (scheme and scheme.get_head_class(model)):
        unused = {key: getattr(defaults, key) for key in ("head_only", "head_size", "head_frames", "head_lr")}
        return model.replace(head=False if has_own_head else None, **unused)
    if model.polish_steps:
        raise InputError("A pixel head replaces the refiner that model.polish_steps trains. Set model.polish_steps=0.")
    return model.replace(head=None if has_own_head or model.head_only else True)


def _reset_unused_settings(config: RunConfig, controls: Sequence[type[Control]]) -> RunConfig:
    """Reset the settings that cannot affect this run to their defaults, so that equivalent runs have one id."""
    render_keys = {"max_faces"}
    for control in controls:
        render_keys.update(control.render_settings)
        if control.calibrated:
            render_keys.add("calibration_error")
    data = config.data
    render = RenderSettings(**{key: getattr(data.render, key) for key in render_keys})
    data = data.replace(render=render, sim=data.sim if data.is_simulated else SimSettings())
    if not (data.path or data.test_path):
        data = data.replace(moving_clips=False, commanded=False)

    if config.backbone.pretrained:
        backbone = config.backbone.replace(small=TinyBackboneSettings())
    else:
        backbone = BackboneSettings(small=config.backbone.small, adaptation=config.backbone.adaptation)
    return config.replace(data=data, backbone=backbone)
