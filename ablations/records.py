"""The record of a study, as stored in an output directory."""

from typing import Any, ClassVar

from pydantic import Field

from experiments.config import Overrides
from ioi_lightning.storage.records import FrozenModel, Record

FOLD_AXIS = "data.split.fold"
"""The cross-validation axis. A report pools its tables into one."""
BUDGET_AXIS = "budget"
"""The axis of a study with ``budgets``, in optimizer steps. With ``equal: compute``, these are the baseline's steps."""


class Cell(FrozenModel):
    """One arm at one grid point, with one seed."""

    arm: str
    axes: Overrides
    seed: int
    run: str
    """The run id."""
    variant: str
    """The variant id, which all seeds of a configuration share."""
    series: str = ""
    """In a study with budgets, an id that all seeds and budgets of a configuration share."""


class StudyRecord(Record):
    """The cells of a study, and the study file and command line that produced them."""

    REPAIR_HINT: ClassVar[str] = "Delete it and repeat the command, which lists the finished runs again."

    name: str
    title: str
    baseline: str
    order: int
    """The number of records in the output directory when this one was created."""
    changes: Overrides
    """The settings from the command line."""
    tuned: bool
    tuned_settings: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The settings from ``--tuned``, by arm."""
    notes: tuple[str, ...] = ()
    cells: list[Cell]
    sequence_number: int = 0
    """Orders the records of one name by their most recent command. It is 0 in formats 1 and 2."""
    source_directory: str | None = None
    """The directory of the study file, relative to the output directory."""
    grid_key: str = ""
    input_ids: tuple[str, ...] = ()
    """Digests of the datasets and pretrained backbones of the runs."""
    file_settings: Overrides | None = None
    """The study file's ``preset``, ``set``, ``axes`` and ``equal``, by dotted key. None in formats 1 and 2."""
    file_arms: tuple[str, ...] = ()
    file_seeds: tuple[int, ...] = ()
    file_budgets: tuple[int, ...] = ()
    """The arms, seeds and budgets in the study file, as opposed to those that only a command line added."""
