"""Match an arm's trainable parameter count or training compute to the baseline's."""

from bisect import bisect_left
from collections.abc import Callable, Collection
from functools import cache

from experiments.config import Overrides
from experiments.config.plan import Plan
from experiments.estimation.meta_model import MetaModel, count_training_flops
from ioi_lightning.conditioner import MAX_SIZE
from ioi_lightning.errors import InputError

_RELATIVE_TOLERANCE = 0.1
_SIZE_KEY = "conditioner.size"


def match_budget(
    arm: str, build_plan: Callable[[Overrides], Plan], baseline: Plan, equal: Collection[str]
) -> Overrides:
    """Return the overrides that give an arm the budget of ``baseline``.

    Args:
        arm: The arm's name, for error messages.
        build_plan: Returns the arm's plan with additional overrides.
        baseline: The plan whose budget is matched.
        equal: The quantities to match: "parameters", "compute" or both.
    """
    overrides: Overrides = {}
    # The size is matched first, because it changes the FLOPs per step.
    if "parameters" in equal:
        overrides |= _match_parameter_count(arm, build_plan, MetaModel.from_plan(baseline).trainable_params)
    if "compute" in equal:
        overrides["trainer.max_steps"] = _compute_matching_steps(arm, build_plan(overrides), baseline)
    return overrides


def _match_parameter_count(arm: str, build_plan: Callable[[Overrides], Plan], target_count: int) -> Overrides:
    """Find the ``conditioner.size`` whose parameter count is closest to ``target_count``, by binary search."""

    @cache
    def count_parameters(size: int) -> int:
        return MetaModel.from_plan(build_plan({_SIZE_KEY: size})).trainable_params

    default_plan = build_plan({})
    closest_count = MetaModel.from_plan(default_plan).trainable_params
    if closest_count == target_count:
        return {}
    overrides: Overrides = {}
    hint = "Add an option 'size' to its scheme, or remove the arm."
    if "size" in default_plan.config.conditioner:
        upper_size = min(MAX_SIZE, bisect_left(range(MAX_SIZE + 1), target_count, lo=1, key=count_parameters))
        lower_size = max(1, upper_size - 1)
        size = min(upper_size, lower_size, key=lambda size: abs(count_parameters(size) - target_count))
        overrides = {_SIZE_KEY: size}
        closest_count = count_parameters(size)
        hint = "Make the largest arm the baseline."
    if abs(closest_count - target_count) > _RELATIVE_TOLERANCE * target_count:
        raise InputError(
            f"The arm '{arm}' cannot match the baseline's {target_count:,} parameters to within "
            f"{_RELATIVE_TOLERANCE:.0%}: its closest count is {closest_count:,}. {hint}"
        )
    return overrides


def _compute_matching_steps(arm: str, plan: Plan, baseline: Plan) -> int:
    """Return the number of steps at which ``plan`` uses as many training FLOPs as ``baseline``."""
    budget_flops = count_training_flops(baseline, baseline.config.trainer.max_steps)
    step_flops = count_training_flops(plan, 1)
    if not (budget_flops and step_flops):
        raise InputError(
            f"The FLOPs of '{arm}' or of the baseline cannot be counted, because its scheme does not run on torch's "
            "meta device. Remove 'compute' from the study's 'equal', and set each arm's trainer.max_steps."
        )
    return max(1, round(budget_flops / step_flops))
