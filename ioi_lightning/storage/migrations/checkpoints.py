"""Migrations of the training state in Lightning checkpoints."""

from typing import Any


def upgrade_training_state(checkpoint: dict[str, Any]) -> None:
    """Merge the parameter groups of a format 1 checkpoint in place. It gave Muon one group for each weight shape."""
    for optimizer in checkpoint.get("optimizer_states", []):
        groups = optimizer["param_groups"]
        parameter_indices = [index for group in groups for index in group["params"]]
        optimizer["param_groups"] = [groups[0] | {"params": parameter_indices}]
    for scheduler in checkpoint.get("lr_schedulers", []):
        for name in ("base_lrs", "_last_lr", "lr_lambdas"):
            scheduler[name] = scheduler[name][:1]
