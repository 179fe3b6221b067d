"""The stages that train the backbone without actions. All arms share their outputs through the cache."""

from abc import abstractmethod
from functools import cached_property
from pathlib import Path

from experiments.config import bundle
from experiments.config.plan import Plan, Stage
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.config.settings import TinyBackboneSettings
from ioi_lightning.recordings.provenance import SEEN_EPISODES_FILE, SeenEpisodes
from ioi_lightning.storage import cache, revisions
from ioi_lightning.storage.exports import ADAPTATION_FILE

_CLIP_KEYS = (
    "data.history",
    "data.future",
    "data.memory",
    "data.clip_stride",
    "data.moving_clips",
    "data.contact_repeats",
)
_SMALL_BACKBONE_KEYS = tuple(f"backbone.small.{name}" for name in TinyBackboneSettings.model_fields)
_AUTOENCODER_KEYS = tuple(key for key in _SMALL_BACKBONE_KEYS if key.startswith("backbone.small.codec_"))
_REFINER_KEYS = ("backbone.small.restorer_steps", "backbone.small.restorer_width")


class BackboneStage(Stage):
    """A stage whose output is the cache entry ``backbones/<id>``."""

    @abstractmethod
    def train(self, output_directory: Path) -> None:
        """Write the weights into ``output_directory``, resuming from a checkpoint in it if there is one."""

    def run(self) -> Path:
        """Train unless the cache has the output, record ``seen_episodes`` in it, and return its directory."""
        directory = cache.get_or_build("backbones", self.id, self.train)
        if not (directory / SEEN_EPISODES_FILE).exists():
            self.seen_episodes.write(directory / SEEN_EPISODES_FILE)
        return directory


class _Pretraining(BackboneStage):
    """A stage that trains one component of the small backbone."""

    output = "backbone"

    @property
    def is_enabled(self) -> bool:
        return not (self.plan.pretrained or bundle.is_usable_without_finetuning(self.plan.config))

    @property
    def initial_backbone(self) -> BackboneSource | None:
        """The backbone that initializes the weights, or None for random initialization."""
        return bundle.load_bundled_backbone() if bundle.is_usable_for_initialization(self.plan.config) else None

    @property
    def seen_episodes(self) -> SeenEpisodes:
        inherited_episodes = self.initial_backbone.seen_episodes if self.initial_backbone else None
        return SeenEpisodes.merge(filter(None, [super().seen_episodes, inherited_episodes]))

    def run_parent(self) -> Path:
        """Run the previous stage unless its output is cached, and return its directory."""
        assert isinstance(self.parent, BackboneStage)
        return self.parent.run()


class AutoencoderPretraining(_Pretraining):
    """Fits the patch autoencoder to the training clips."""

    name = "autoencoder pre-training"
    config_keys = (*_AUTOENCODER_KEYS, "trainer.precision", *_CLIP_KEYS)

    @property
    def parent_id(self) -> str | None:
        return self.initial_backbone.fingerprint if self.initial_backbone else None

    @cached_property
    def id(self) -> str:
        revision = revisions.AUTOENCODER if self.plan.config.backbone.small.codec_steps else 0
        train_digest = self.plan.clip_index.split_manifest.compute_digest("train")
        parent_id = self.parent_id or False  # existing cache keys hash False, not None
        return cache.compute_digest(
            revisions.ENCODING, revision, train_digest, self.settings, parent_id, *self.plan.clip_revisions
        )

    def train(self, output_directory: Path) -> None:
        from experiments.pretraining.autoencoder import pretrain_autoencoder

        pretrain_autoencoder(self.plan, self.initial_backbone, output_directory)


class TransformerPretraining(_Pretraining):
    """Trains the transformer on the autoencoder's latents."""

    name = "transformer pre-training"
    config_keys = tuple(key for key in _SMALL_BACKBONE_KEYS if key not in _REFINER_KEYS)

    @cached_property
    def id(self) -> str:
        return cache.compute_digest(revisions.TRAINING, self.parent_id, self.settings)

    @property
    def clip_count(self) -> int:
        small = self.plan.config.backbone.small
        return small.steps * small.batch_size

    def train(self, output_directory: Path) -> None:
        from experiments.pretraining.transformer import pretrain_transformer

        pretrain_transformer(self.plan, self.run_parent(), self.initial_backbone, output_directory)


class RefinerPretraining(_Pretraining):
    """Trains the autoencoder's refiner on the transformer's predictions."""

    name = "refiner pre-training"
    config_keys = _REFINER_KEYS

    @property
    def is_enabled(self) -> bool:
        """A non-default width changes the id even with zero steps."""
        return super().is_enabled and bool(self.settings)

    @cached_property
    def id(self) -> str:
        return cache.compute_digest(revisions.REFINER, self.parent_id, self.settings)

    @property
    def clip_count(self) -> int:
        """Assumes that a step costs as much as a step of transformer pre-training."""
        small = self.plan.config.backbone.small
        return small.restorer_steps * small.batch_size

    def download(self) -> None:
        from experiments.pretraining.discriminator import download_feature_extractor

        if self.clip_count:
            download_feature_extractor()

    def run(self) -> Path:
        return super().run() if self.clip_count else self.run_parent()

    def train(self, output_directory: Path) -> None:
        from experiments.pretraining.refiner import pretrain_refiner

        pretrain_refiner(self.plan, self.run_parent(), self.initial_backbone, output_directory)


class Adaptation(BackboneStage):
    """Adapts the backbone to clean history frames with LoRA."""

    name = "adaptation"
    output = "adaptation"
    config_keys = ("backbone.adaptation.", "trainer.precision", "backbone.prompt", "backbone.instructions", *_CLIP_KEYS)

    @property
    def is_enabled(self) -> bool:
        return self.plan.has_adaptation

    @cached_property
    def id(self) -> str:
        plan = self.plan
        train_inputs = plan.clip_index.split_manifest.compute_digest("train"), plan.list_instructions("train")
        inputs = self.parent_id, train_inputs, self.settings, *plan.clip_revisions
        key = cache.compute_digest(revisions.ENCODING, revisions.TRAINING, *inputs)
        return revisions.apply_revisions(key, "ADAMW", "LORA")

    @property
    def clip_count(self) -> int:
        adaptation = self.plan.config.backbone.adaptation
        return adaptation.steps * adaptation.batch_size

    def train(self, output_directory: Path) -> None:
        from experiments.pretraining.adaptation import train_adaptation

        train_adaptation(self.plan, _load_unadapted_backbone(self.plan), output_directory)


def build_backbone(plan: Plan) -> BackboneSource:
    """Run the backbone stages of ``plan`` in order, and return the frozen backbone that its arms share."""
    backbone = _load_unadapted_backbone(plan)
    for stage in plan.stages:
        if isinstance(stage, Adaptation):
            backbone = backbone.with_adaptation(stage.run() / ADAPTATION_FILE)
    return backbone


def _load_unadapted_backbone(plan: Plan) -> BackboneSource:
    """Run the pre-training stages of ``plan``, if it has any, and return the backbone before adaptation."""
    directories = [stage.run() for stage in plan.stages if isinstance(stage, _Pretraining)]
    if directories:
        return BackboneSource(str(directories[-1]))
    return plan.pretrained or bundle.load_bundled_backbone()
