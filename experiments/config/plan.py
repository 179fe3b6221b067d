"""A run's validated config, its training stages, and the ids of its artifacts.

Each id hashes only the inputs of its artifact: ``backbone_id``, then ``weights_id``, then the id of the scores.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from experiments.config import Overrides, RunConfig, bundle, setting_categories
from ioi_lightning.backbone.source import BackboneSource, LatentGeometry
from ioi_lightning.controls.base import Control
from ioi_lightning.controls.control_set import ControlSet
from ioi_lightning.controls.lookup import find_control
from ioi_lightning.controls.rig import Rig
from ioi_lightning.data.clip_index import ClipIndex
from ioi_lightning.data.splits.manifest import SplitName
from ioi_lightning.evaluation.metric import MetricPlugin
from ioi_lightning.models.schemes import Scheme
from ioi_lightning.recordings.provenance import SeenEpisodes
from ioi_lightning.storage import cache, revisions
from ioi_lightning.storage.migrations.records import UNRECORDED_BACKBONE_NOTE

WARP_ROW = "kinematic_warp"
REFERENCE_ROWS = ("repeat_last_frame", WARP_ROW, "codec")
"""The baselines that are scored like arms, but have no model. ``WARP_ROW`` needs calibrated data."""

_ID_LENGTH = 10
_ACTION_SWAP_REVISION = 2


def list_controls(config: RunConfig, scheme: Scheme | None) -> list[type[Control]]:
    """Return the control classes of ``scheme``, or if it is None those of the reference row ``config.scheme``."""
    if scheme:
        return scheme.controls
    return [find_control("warp")] if config.scheme == WARP_ROW else []


def is_history_conditioned(config: RunConfig, pretrained: BackboneSource | None) -> bool:
    """Return whether the unadapted backbone was trained to continue clean history frames."""
    return pretrained.supports_history(config.data) if pretrained else config.backbone.small.history


class Stage(ABC):
    """One training stage of ``plan``, which continues from ``parent``. See ``experiments.stages`` for the order."""

    name: ClassVar[str]
    output: ClassVar[Literal["backbone", "adaptation", "model"]]
    config_keys: tuple[str, ...]
    """The settings that the id hashes. A key that ends in a dot selects a whole section."""

    def __init__(self, plan: Plan, parent: Stage | None) -> None:
        self.plan = plan
        self.parent = parent

    @property
    @abstractmethod
    def is_enabled(self) -> bool:
        """Whether the plan's config requires this stage."""

    @cached_property
    @abstractmethod
    def id(self) -> str:
        """The hash of all inputs that determine the stage's output, except ``config.seed``."""

    @property
    def parent_id(self) -> str | None:
        """The id of the weights that the stage starts from, or None for random initialization."""
        return self.parent.id if self.parent else self.plan.initial_backbone_id

    @property
    def settings(self) -> Overrides:
        """The non-default values of ``config_keys``."""
        return setting_categories.select_settings(self.plan.config, self.config_keys)

    @property
    def seen_episodes(self) -> SeenEpisodes:
        """The episodes that the stage trains on, which no run that uses its output may test on."""
        return self.plan.clip_index.split_manifest.get_seen_episodes("train")

    @property
    def clip_count(self) -> int | None:
        """The number of clips that pass forward and backward through the transformer, or None if it is unknown."""
        return None

    def estimate_flops(self, flops_per_clip: float) -> float | None:
        """Return the stage's training FLOPs, or None if ``clip_count`` is unknown."""
        return None if self.clip_count is None else self.clip_count * flops_per_clip

    def download(self) -> None:  # noqa: B027  (most stages download nothing)
        """Download the files that the stage reads from the hub, other than the backbone."""


@dataclass(frozen=True)
class Plan:
    """A run's config, resolved against its data and backbone. ``Planner`` creates it."""

    config: RunConfig
    """The normalized config. Settings that cannot affect the run are at their defaults, so they change no id."""
    clip_index: ClipIndex
    scheme: Scheme | None
    """None for a reference row."""
    metrics: dict[SplitName, list[MetricPlugin]]
    pretrained: BackboneSource | None
    """The backbone that ``backbone.pretrained`` names, or None for the small backbone."""
    geometry: LatentGeometry
    stage_types: tuple[type[Stage], ...]
    allow_download: bool = True
    """If False, a backbone that is not yet downloaded is identified by its commit, which suffices for a dry run."""
    stored_weights_id: str | None = None
    """The ``weights_id`` of a stored model that is evaluated under this config."""

    @property
    def is_reference(self) -> bool:
        """Whether the run is one of ``REFERENCE_ROWS``."""
        return self.scheme is None

    @property
    def controls(self) -> list[type[Control]]:
        """The control classes that the scheme or the reference row reads."""
        return list_controls(self.config, self.scheme)

    @property
    def has_head(self) -> bool:
        """Whether a pixel head finishes the decoded frames."""
        return bool(self.scheme and self.scheme.get_head_class(self.config.model))

    @property
    def reference_rows(self) -> list[str]:
        """The reference rows that the run's data supports."""
        return [name for name in REFERENCE_ROWS if name != WARP_ROW or self.clip_index.source.calibrated]

    @property
    def is_trainable(self) -> bool:
        """Whether the run has a conditioner, a head or LoRA layers to train."""
        return bool(self.scheme and (self.controls or self.has_head or self.config.model.lora_rank))

    @property
    def has_adaptation(self) -> bool:
        """Whether the backbone is adapted to clean history before the run trains."""
        return bool(self.config.backbone.adaptation.steps)

    @property
    def notes(self) -> list[str]:
        """The warnings about the data and the backbone that qualify the run's results."""
        notes = list(self.clip_index.notes)
        if self.pretrained and not (self.pretrained.has_text_encoder or self.pretrained.is_embedded):
            notes.append(f"{self.pretrained.name} has no text encoder, so the text context is all zeros.")
        if self.pretrained and self.pretrained.seen_episodes is None:
            notes.append(UNRECORDED_BACKBONE_NOTE)
        if self.pretrained and self.pretrained.family.license_note:
            notes.append(self.pretrained.family.license_note)
        is_finetuned = self.has_adaptation or self.config.model.lora_rank > 0
        if not is_finetuned and not is_history_conditioned(self.config, self.pretrained):
            notes.append(
                "The backbone was not trained on clean history frames, and is not adapted to them. Arms then differ in "
                "how well they learn to use the history as well as the actions. Set backbone.adaptation.steps for a "
                "fair comparison."
            )
        return notes

    @property
    def prompts(self) -> list[str]:
        """The text prompt of each episode of the source."""
        backbone = self.config.backbone
        episodes = self.clip_index.source.episodes
        return [episode.instruction if backbone.instructions else backbone.prompt for episode in episodes]

    @cached_property
    def stages(self) -> list[Stage]:
        """The enabled training stages, in execution order."""
        stages: list[Stage] = []
        for stage_type in self.stage_types:
            stage = stage_type(self, stages[-1] if stages else None)
            if stage.is_enabled:
                stages.append(stage)
        return stages

    @cached_property
    def identity(self) -> str:
        """The hash of the scheme's source code, options and controls."""
        if self.scheme is None:
            return cache.compute_digest(self.config.scheme, *(control.compute_identity() for control in self.controls))
        head_revisions = revisions.get_changed_revisions("PIXEL_HEAD") if self.has_head else []
        return cache.compute_digest(self.scheme.identity, *head_revisions)

    @cached_property
    def initial_backbone_id(self) -> str:
        """The id of ``pretrained``, or else of the bundled backbone."""
        if self.pretrained:
            is_available = self.allow_download or self.pretrained.is_downloaded
            key = self.pretrained.identity if is_available else self.pretrained.directory.name
            return revisions.apply_revisions(key, *self._list_backbone_revisions())
        return bundle.load_bundled_backbone().fingerprint

    @property
    def unadapted_backbone_id(self) -> str:
        """The id of the backbone after pre-training and before adaptation."""
        return self._get_output_id("backbone")

    @property
    def backbone_id(self) -> str:
        """The id of the frozen weights that all arms of a table share."""
        return self._get_output_id("backbone", "adaptation")

    @property
    def weights_id(self) -> str:
        """The id of the trained weights, including the seed. For a reference row, it equals ``id``."""
        if self.is_reference:
            return self.id
        return self.stored_weights_id or self._hash_with_seed(self._get_output_id("model"))

    @cached_property
    def variant_id(self) -> str:
        """The id of the test scores without the seed. It is equal for all seeds of one table row."""
        return self._compute_variant_id("test")

    @property
    def id(self) -> str:
        """The id of the test scores, which is the run id."""
        return self._hash_with_seed(self.variant_id)

    @cached_property
    def test_set_id(self) -> str:
        """The hash of the test clips."""
        return self.clip_index.compute_digest("test")

    @property
    def clip_revisions(self) -> tuple[float, ...]:
        """The revisions of the enabled options that select training clips."""
        data = self.config.data
        pause_revisions = revisions.PAUSES if data.moving_clips else ()
        contact_revisions = revisions.CONTACTS if data.contact_repeats > 1 else ()
        return (*pause_revisions, *contact_revisions)

    def build_controls(self, rig: Rig) -> ControlSet:
        """Instantiate ``controls`` on ``rig``."""
        if self.scheme:
            return self.scheme.build_controls(rig, self.config.data, self.config.model)
        return ControlSet(self.controls, rig, self.config.data)

    def get_scores_id(self, split: SplitName) -> str:
        """Return the id of the scores on ``split``, including the seed."""
        scores_id = self._hash_with_seed(self._compute_variant_id(split))
        # Until release 0.3.0, validation used the run's seed for its noise. It now uses the seed 0.
        has_other_noise = split == "validation" and self.config.seed != 0
        return self._hash_with_seed(scores_id) if has_other_noise else scores_id

    def needs_swapped_controls(self, split: SplitName) -> bool:
        """Return whether a metric of ``split`` needs a second prediction, with another episode's controls."""
        return any(metric.needs.other_controls for metric in self.metrics[split])

    def list_instructions(self, split: SplitName) -> list[str] | None:
        """Return the instruction of each segment of ``split``, or None unless ``backbone.instructions`` is set."""
        if not self.config.backbone.instructions:
            return None
        episodes = self.clip_index.source.episodes
        return [episodes[segment.episode].instruction for segment in self.clip_index.segments[split]]

    def get_scoring_inputs(self, split: SplitName) -> object:
        """Return all inputs that determine the scores on ``split``, except the weights."""
        metrics = self.metrics[split]
        uses_calibration = any(control.calibrated for control in self.controls)
        uses_calibration |= any(metric.needs.camera for metric in metrics)
        inputs: list[object] = [
            self.clip_index.compute_digest(split, uses_calibration),
            [metric.identity for metric in metrics],
        ]
        if self.scheme:
            inputs += [
                setting_categories.select_settings(self.config, setting_categories.SAMPLING_KEYS),
                self.pretrained.noise_schedule if self.pretrained else None,
                self.list_instructions(split),
            ]
        inputs += revisions.get_changed_revisions(*self._list_scoring_revisions())
        return [revisions.SCORING, split, inputs]

    def _get_output_id(self, *outputs: str) -> str:
        """Return the id of the last stage that produces one of ``outputs``, or else of the initial backbone."""
        stages = [stage for stage in self.stages if stage.output in outputs]
        return stages[-1].id if stages else self.initial_backbone_id

    def _hash_with_seed(self, key: str) -> str:
        seed = self.config.seed if self.scheme else None
        return cache.compute_digest(key, seed)[:_ID_LENGTH]

    def _compute_variant_id(self, split: SplitName) -> str:
        scoring_inputs = [self.get_scoring_inputs(split)]
        if self.needs_swapped_controls(split):
            scoring_inputs.append(_ACTION_SWAP_REVISION)
        source = self.clip_index.source
        if (
            split == "test"
            and source.calibrated
            and any(metric.needs.optional_camera for metric in self.metrics[split])
        ):
            # Columns such as psnr_robot render the robot with the recorded camera.
            scoring_inputs.append((self.clip_index.compute_digest(split, True), source.embodiment.robot.fingerprint))
        if rollout_chunks := self.config.metrics.rollout_chunks:
            scoring_inputs.append(("rollouts", rollout_chunks))
        if self.config.scheme == WARP_ROW:  # Its plates are fitted to the training episodes.
            training_digest = self.clip_index.split_manifest.compute_digest("train", include_calibration=True)
            scoring_inputs.append((training_digest, source.embodiment.robot.fingerprint))
        if self.is_reference:
            return cache.compute_digest(self.identity, self.backbone_id, *scoring_inputs)
        model_id = self._get_output_id("model")
        # Weights from other code or settings need a different id. Existing ids hash False, not None, if they match.
        is_mismatched = self.weights_id != self._hash_with_seed(model_id)
        mismatched_weights_id = self.stored_weights_id if is_mismatched else False
        return cache.compute_digest(model_id, mismatched_weights_id, *scoring_inputs)

    def _list_backbone_revisions(self) -> list[str]:
        """Return the names of the revisions that apply to every run on this pretrained backbone."""
        assert self.pretrained is not None
        names = []
        if not self.pretrained.is_embedded:
            names += [*self.pretrained.autoencoder_type.encoder_revisions, *self.pretrained.family.revisions]
        if self.pretrained.has_text_encoder:
            names.append("TEXT_ENCODER")
        if self.pretrained.adaptation_path:
            names.append("LORA")
        return names

    def _list_scoring_revisions(self) -> list[str]:
        """Return the names of the revisions that change this run's scores but not its weights."""
        names: list[str] = []
        if self.pretrained and self.config.scheme not in ("repeat_last_frame", WARP_ROW):
            names += self.pretrained.autoencoder_type.decoder_revisions
        if self.scheme and self.config.model.solver == "unipc":
            names.append("UNIPC")
        return names
