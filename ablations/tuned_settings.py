"""The file best.yaml: each arm's best settings from a search, and the inputs that they were tuned on."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from ablations.labels import format_value
from experiments.config import Overrides, RunConfig, setting_categories
from experiments.config.plan import Plan
from ioi_lightning.config.settings import DataSettings
from ioi_lightning.config.yaml_loading import read_yaml
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.storage import cache
from ioi_lightning.storage.exports import MODEL_FILE, ModelRecord
from ioi_lightning.storage.records import FORMAT_VERSION, FrozenModel, Record

BEST_FILE = "best.yaml"
_REPEAT_SEARCH_HINT = "Search again with the options of this command."


class NamedDigest(FrozenModel):
    """A digest for comparisons, with a name for error messages."""

    name: str
    digest: str


class SearchProvenance(FrozenModel):
    """The inputs of a search."""

    preset: NamedDigest
    data: NamedDigest
    backbone: NamedDigest
    settings: Overrides
    """The non-default settings that affect the weights."""

    @classmethod
    def from_plan(cls, preset_name: str, preset: RunConfig, plan: Plan) -> SearchProvenance:
        """Build the provenance from a ``plan`` with the settings that all arms share."""
        manifest = plan.clip_index.split_manifest
        data_digest = cache.compute_digest(manifest.compute_digest("train"), manifest.compute_digest("validation"))
        preset_digest = cache.compute_digest(setting_categories.get_weight_settings(preset))
        if plan.pretrained:
            backbone = NamedDigest(name=plan.pretrained.name, digest=plan.backbone_id)
        else:
            backbone = NamedDigest(name="small", digest="")
        return cls(
            preset=NamedDigest(name=preset_name, digest=preset_digest),
            data=NamedDigest(name=plan.config.data.name, digest=data_digest),
            backbone=backbone,
            settings=setting_categories.get_weight_settings(plan.config),
        )


class BestTrial(FrozenModel):
    """The result of one arm's search."""

    trials: int
    """The number of trials that the arm had."""
    validation: dict[str, float] | None = None
    """The best trial's objective values."""
    set: Overrides
    at_edge: tuple[str, ...] = ()
    """The keys of ``set`` whose values lie at the edge of the search space."""
    study: str = ""
    """The name of the Optuna study."""


class TunedSettings(Record):
    """The contents of best.yaml."""

    KIND: ClassVar[str] = "tuned"
    REPAIR_HINT: ClassVar[str] = "Repeat the search's command, which writes it again."

    settings_digest: str = ""
    """Equal for searches whose arms are comparable."""
    provenance: SearchProvenance | None = None
    """None in format 1."""
    arms: dict[str, BestTrial]
    file: str = ""
    """The path that this record was read from. It is not stored."""

    def to_dict(self) -> dict[str, Any]:
        """Return the stored fields as YAML-compatible values."""
        return {"format_version": FORMAT_VERSION, **self.model_dump(mode="json", exclude={"file"})}

    def describe_edges(self, arm_names: Collection[str]) -> list[str]:
        """Return a note if a best value of one of ``arm_names`` lies at the edge of its search space."""
        edges = [
            f"{key}={format_value(trial.set[key])} for {arm}"
            for arm, trial in self.arms.items()
            for key in trial.at_edge
            if arm in arm_names and key in trial.set
        ]
        if not edges:
            return []
        return [f"A best value lies at the edge of its search space: {format_list(edges)}. Search a wider space."]

    def check_provenance(self, current: SearchProvenance, plan: Plan) -> list[str]:
        """Raise ``InputError`` if the search used another preset, dataset or backbone than the current study.

        Args:
            current: The provenance of the current study.
            plan: A plan with the settings that all arms of the current study share.

        Returns:
            Notes on other differences.
        """
        if self.provenance is None:
            return self._check_format_1(plan)
        for field in ("preset", "data", "backbone"):
            expected = getattr(self.provenance, field)
            actual = getattr(current, field)
            if expected.digest != actual.digest:
                detail = " with different content or splits" if expected.name == actual.name else f", not {actual.name}"
                raise InputError(f"{self.file} was tuned on the {field} {expected.name}{detail}. {_REPEAT_SEARCH_HINT}")
        keys = self.provenance.settings | current.settings
        if differing_keys := [key for key in keys if self.provenance.settings.get(key) != current.settings.get(key)]:
            return [f"The settings were tuned under other values of {format_list(differing_keys)}."]
        return []

    def _check_format_1(self, plan: Plan) -> list[str]:
        """Compare ``plan`` with the export of a trial, because format 1 has no provenance."""
        if model_file := next(Path(self.file).parent.glob(f"trials/*/model/{MODEL_FILE}"), None):
            model_config = ModelRecord.read(model_file).arguments
            has_same_data = _get_data_signature(model_config.data) == _get_data_signature(plan.config.data)
            if not has_same_data or bool(model_config.backbone) != bool(plan.pretrained):
                raise InputError(f"{self.file} was tuned on another preset or dataset. {_REPEAT_SEARCH_HINT}")
        return ["The settings were tuned by release 0.2.0, which did not record their preset and split."]


def _get_data_signature(settings: DataSettings) -> object:
    """Return the settings that distinguish presets and datasets, independent of the dataset's parent directory."""
    return Path(settings.name).name, settings.size, settings.future, settings.sim


def read_best_file(file: Path) -> TunedSettings:
    """Read a best.yaml of any format version."""
    return TunedSettings.from_dict(read_yaml(file) | {"file": str(file)}, file)


def load_tuned_settings(path: Path) -> TunedSettings:
    """Read a search's output directory or its best.yaml, and check that all arms had equally many trials."""
    tuned = read_best_file(path / BEST_FILE if path.is_dir() else path)
    if len({arm.trials for arm in tuned.arms.values()}) > 1:
        trial_counts = format_list(f"{name} {arm.trials}" for name, arm in tuned.arms.items())
        raise InputError(
            f"{tuned.file}: the arms had different numbers of trials ({trial_counts}). Search them all with the "
            "same --trials."
        )
    return tuned
