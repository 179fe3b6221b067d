"""The schemas of the JSON files in a run directory."""

from typing import Any, ClassVar

from pydantic import Field

from ioi_lightning.errors import format_list
from ioi_lightning.evaluation.columns import MetricColumn
from ioi_lightning.storage.exports import TrainingCost
from ioi_lightning.storage.records import FrozenModel, Record

RESCORE_HINT = "Restore it from a backup, or delete result.json in its directory and repeat the command to score again."


class DataSummary(FrozenModel):
    """The properties of a run's data that a table's caption states. Most fields copy a setting of ``data``."""

    recordings: tuple[str, ...]
    """The labels of the recordings of ``data.path``."""
    test_recordings: tuple[str, ...] = ()
    """The labels of the recordings of ``data.test_path``."""
    cameras: tuple[str, ...] = ()
    episodes: dict[str, int]
    """The number of episodes in each split."""
    history: int
    future: int
    size: tuple[int, int]
    seconds: float | None = None
    """The duration of the predicted frames, or None if the frame rate is unknown."""
    signals: tuple[str, ...] = ()
    """The names of the recorded signals that the joints are read from."""
    commanded: bool = False
    moving_clips: bool = False

    def format_caption(self) -> str:
        """Describe the data and the prediction task in a few sentences."""
        episode_counts = ", ".join(f"{count} {split}" for split, count in self.episodes.items())
        text = f"The data is {' and '.join(self.recordings)}"
        if self.test_recordings:
            text += f", tested on {' and '.join(self.test_recordings)}"
        text += f" (episodes: {episode_counts})"
        if self.cameras:
            text += f", from the camera {' and '.join(self.cameras)}"
        duration = "at an unknown frame rate" if self.seconds is None else f"which last {self.seconds:.2f} s"
        height, width = self.size
        text += f". From {self.history} frame(s) of {height} x {width}, a model predicts {self.future}, {duration}."
        if self.moving_clips:
            text += " Clips in which the robot pauses are excluded."
        if self.signals and self.commanded:
            text += f" The joints are the commanded ones, from {format_list(self.signals)}."
        elif self.signals:
            text += (
                f" The joints are read from {format_list(self.signals)}. Measured joints leak the outcome of each "
                "contact to the model; set data.commanded=true to use the commands."
            )
        return text


class RunRecord(Record):
    """``run.json``: identifies one evaluation of one set of weights. It is written before the run starts."""

    KIND: ClassVar[str] = "run"
    REPAIR_HINT: ClassVar[str] = "Restore it from a backup, or move its directory away and repeat the command."

    id: str
    weights: str = ""
    """``Plan.weights_id``. It is empty in records of format 1."""
    backbone: str = ""
    """``Plan.backbone_id``."""
    stable_id: str = ""
    """Equal for the runs that share the stable phase of the schedule wsd, and empty for any other run."""
    identity: str = ""
    """``Plan.identity``, the hash of the scheme's source code, options and controls."""
    arm: str = ""
    variant: str = ""
    """``Plan.variant_id``."""
    test_set: str = ""
    """``Plan.test_set_id``."""
    reference: bool = False
    """Whether the run is a reference row."""
    config: dict[str, Any] = Field(default_factory=dict)
    data_summary: DataSummary | None = None
    notes: tuple[str, ...] = ()


class RunResult(Record, TrainingCost):
    """``result.json``: the aggregate scores. It is written last, so it marks the run as finished."""

    KIND: ClassVar[str] = "result"
    REPAIR_HINT: ClassVar[str] = RESCORE_HINT

    metrics: dict[str, float]
    columns: dict[str, MetricColumn]
    clips: int
    """The number of scored clips."""
    jackknife: dict[str, list[float]]
    """For each distribution distance, such as FVD, its value with each group of episodes left out."""
    backbone_fingerprint: str = ""
    notes: tuple[str, ...] = ()
    """The warnings from fitting the rig, which are unknown when ``run.json`` is written."""
    versions: dict[str, str] = Field(default_factory=dict)
    """The versions of the packages that affect the scores."""


class ValidationCurve(Record):
    """``validation.json``: the validation results during training. Each list has one entry per validation."""

    REPAIR_HINT: ClassVar[str] = "Restore it from a backup, or delete it to omit the run's validation curve."

    steps: list[int]
    """The number of optimizer steps before each validation, in ascending order."""
    metrics: dict[str, list[float | None]]
    """``loss`` and the columns of ``metrics.validation``. An entry is None if that validation did not compute it."""

    @classmethod
    def from_results(cls, results: dict[int, dict[str, float]]) -> ValidationCurve:
        """Build the curve from the metrics of each validation, by optimizer step."""
        names = dict.fromkeys(name for metrics in results.values() for name in metrics)
        columns = {name: [metrics.get(name) for metrics in results.values()] for name in names}
        return cls(steps=list(results), metrics=columns)


class ClipMetrics(Record):
    """``clips.json``: a table in which each list has one entry per scored clip."""

    KIND: ClassVar[str] = "clips"
    REPAIR_HINT: ClassVar[str] = RESCORE_HINT

    episode: list[str]
    group: list[str]
    """The duplicate group, which is equal for all clips of an episode and of its duplicates."""
    recording: list[str]
    task: list[str]
    first_frame: list[int] = Field(default_factory=list)
    metrics: dict[str, list[list[float] | float | None]]
    """Each entry is a value per frame, one value for the clip, or None if the metric does not apply to the clip."""
