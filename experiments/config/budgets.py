"""Relate the plans that differ only in their budget, ``trainer.max_steps``."""

from dataclasses import replace

from experiments.config.plan import Plan
from ioi_lightning.optim.schedule import count_stable_steps


def replace_budget(plan: Plan, max_steps: int) -> Plan:
    """Return the plan of the same run with another ``trainer.max_steps``."""
    config = plan.config.replace(trainer=plan.config.trainer.replace(max_steps=max_steps))
    return replace(plan, config=config, stored_weights_id=None)


def remove_budget(plan: Plan) -> Plan:
    """Return a plan whose ids do not depend on ``trainer.max_steps``."""
    return replace_budget(plan, 1)


def get_stable_steps(plan: Plan) -> int:
    """Return the number of steps that a longer run can reuse. It is 0 unless the plan trains with the schedule wsd."""
    config = plan.config
    if config.model.schedule != "wsd" or not plan.is_trainable:
        return 0
    return count_stable_steps(config.trainer.max_steps, config.model.decay_fraction)


def compute_stable_id(plan: Plan) -> str:
    """Return the id that all budgets of a run share, including its seed, or "" if the plan has no stable phase."""
    return remove_budget(plan).weights_id if get_stable_steps(plan) else ""
