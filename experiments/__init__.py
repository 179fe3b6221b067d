"""Configure, train and score a single run.

Subpackages import only from earlier ones in this order: ``config``, ``reporting``, ``estimation``, ``training``,
``pretraining``, ``stages``, ``runs``.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ioi_lightning.data.datamodule import ClipDataModule
    from ioi_lightning.models.world_model import WorldModel


def build(preset: str | Path = "cpu", changes: Mapping[str, Any] | None = None) -> tuple[WorldModel, ClipDataModule]:
    """Build an untrained LightningModule and its DataModule, for use with any Trainer.

    Args:
        preset: The name of a bundled preset, or the path of a YAML config file.
        changes: Overrides by dotted key, such as ``{"scheme": "adaln", "model.lr": 0.01}``.
    """
    # Imported lazily: every command imports this package, and most commands do not need torch.
    from experiments.config import build_config, resolve_paths
    from experiments.runs.planner import Planner
    from experiments.runs.preparation import build_untrained_model, prepare_run
    from ioi_lightning.runtime.notes import emit_note

    overrides = resolve_paths(changes or {}, Path(), "changes")
    config = build_config(str(preset), overrides, "changes")
    plan = Planner()(config)
    backbone, data = prepare_run(plan)
    for note in (*plan.notes, *data.controls.rig.notes):
        emit_note(note)
    return build_untrained_model(plan, backbone, data), data
