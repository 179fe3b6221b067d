"""Adapt a backbone to clean history frames, once and without actions. All arms then share the frozen result.

Without adaptation, the arms with the most capacity would score best by learning to use the history, not the actions.
"""

from pathlib import Path

from experiments.config import hardware
from experiments.config.plan import Plan
from experiments.pretraining.transformer import train_without_actions
from ioi_lightning.backbone.adaptation import save_adaptation
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.config.settings import ModelSettings
from ioi_lightning.data.caches.rig_fitting import fit_rig
from ioi_lightning.data.datamodule import ClipDataModule
from ioi_lightning.models.builder import build_components
from ioi_lightning.models.schemes import Scheme
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.storage.checkpoints import CHECKPOINT_FILE
from ioi_lightning.storage.exports import ADAPTATION_FILE, ModelConfig


def train_adaptation(plan: Plan, backbone: BackboneSource, output_directory: Path) -> None:
    """Train LoRA layers on ``backbone``, and write them into ``output_directory``."""
    config = plan.config
    adaptation = config.backbone.adaptation
    # The hyperparameters are independent of ``config.model``, which a study or a search may vary between arms.
    settings = ModelSettings(
        lr=adaptation.lr,
        warmup_steps=adaptation.steps // 20,
        train_shift=backbone.flow_shift,
        lora_rank=adaptation.rank,
        gradient_checkpointing="auto",
        compile=config.model.compile,
    )
    model_config = ModelConfig(
        backbone=backbone.name,
        data=plan.clip_index.settings,
        settings=settings,
        use_bfloat16=hardware.uses_bfloat16(config.trainer),
    )
    model = WorldModel(build_components(model_config, Scheme("none"), fit_rig(plan.clip_index, [])))
    device = hardware.resolve_device(config.trainer)
    data = ClipDataModule(
        plan.clip_index, backbone, model.controls, plan.prompts, batch_size=adaptation.batch_size, device=device
    )
    train_without_actions(plan, model, data, adaptation.steps, output_directory, "adapting the backbone")
    save_adaptation(model.backbone, output_directory / ADAPTATION_FILE)
    (output_directory / CHECKPOINT_FILE).unlink()
