"""The schema of a study's YAML file."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from experiments.config import ClassSpec
from ioi_lightning.config.base import StrictModel
from ioi_lightning.config.settings import Names, parse_name_list

MAX_RUNS = 10_000
_EDGE_FRACTION = 0.05


class Arm(StrictModel):
    """A row of a study: a conditioning scheme, and the settings that apply only to it."""

    name: str
    scheme: str
    set: dict[str, Any] = Field(default_factory=dict)


def expand_arm_shorthand(entry: Any) -> Any:
    """Expand ``mkai`` or ``film.py`` into the fields of an arm, and derive a missing name or scheme from the other."""
    if isinstance(entry, str):
        entry = {"scheme": entry}
    if isinstance(entry, dict) and (scheme := entry.get("scheme") or entry.get("name")):
        return {"name": Path(str(scheme)).stem, "scheme": scheme} | entry
    return entry


class SearchDimension(StrictModel):
    """The values to try for one setting: a list of choices, or a range, which is discrete for an integer setting."""

    low: int | float = 0
    high: int | float = 0
    log: bool = False
    choices: tuple[Any, ...] = ()

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        is_valid_range = self.low < self.high and (self.low > 0 or not self.log)
        if not self.choices and not is_valid_range:
            raise ValueError("give a list of choices, or low and high with low < high (and low > 0 if log is true).")
        return self

    def is_at_edge(self, value: Any) -> bool:
        """Return whether ``value`` is an extreme of three or more numeric choices, or in the outer 5% of the range.

        A bound of 0 is not an edge, because no setting can be negative.
        """
        if self.choices:
            is_numeric = all(type(choice) in (int, float) for choice in self.choices)
            return is_numeric and len(self.choices) > 2 and value in {min(self.choices), max(self.choices)} - {0}
        scale = math.log if self.log else float
        position = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return position >= 1 - _EDGE_FRACTION or (position <= _EDGE_FRACTION and self.low != 0)


def _expand_class_shorthand(value: Any) -> Any:
    return {"class_path": value} if isinstance(value, str) else value


def _expand_choices_shorthand(value: Any) -> Any:
    return {"choices": value} if isinstance(value, list) else value


SearchSpace = dict[str, Annotated[SearchDimension, BeforeValidator(_expand_choices_shorthand)]]


class SearchSettings(StrictModel):
    """The ``search`` section of a study file."""

    trials: int = Field(default=20, ge=1, le=MAX_RUNS)
    """The number of trials per arm."""
    objectives: Names = Field(default=("psnr",), min_length=1)
    sampler: Annotated[ClassSpec | None, BeforeValidator(_expand_class_shorthand)] = None
    """An Optuna sampler, by name or as ``class_path`` and ``init_args``. By default, TPE or an exhaustive grid."""
    pruner: Annotated[ClassSpec, BeforeValidator(_expand_class_shorthand)] = ClassSpec(class_path="median")
    """An Optuna pruner, in the same format, or ``none``."""
    space: SearchSpace = Field(default_factory=dict)
    """The dimensions that all arms share. By default, model.lr within a factor of 5 of the preset's."""
    arm_spaces: dict[str, SearchSpace] = Field(default_factory=dict)
    """Additional dimensions, by arm."""


class Study(StrictModel):
    """The contents of a study file."""

    title: str = ""
    preset: str = "cpu"
    set: dict[str, Any] = Field(default_factory=dict)
    arms: tuple[Annotated[Arm, BeforeValidator(expand_arm_shorthand)], ...] = Field(min_length=1)
    axes: dict[str, Any] = Field(default_factory=dict)
    seeds: tuple[int, ...] = Field(default=(0,), min_length=1)
    budgets: tuple[PositiveInt, ...] = ()
    """Numbers of optimizer steps. Each arm and seed has a row for each, from one warmup-stable-decay schedule."""
    baseline: str | None = None
    """The arm that the others are compared with. By default, the first."""
    equal: Annotated[tuple[Literal["parameters", "compute"], ...], BeforeValidator(parse_name_list)] = ()
    """The budgets to match to the baseline's, through each arm's ``conditioner.size`` and ``trainer.max_steps``."""
    search: SearchSettings = SearchSettings()
