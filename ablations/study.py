"""Expand a study into its grid of runs: arms x axis values x seeds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from ablations.records import BUDGET_AXIS, FOLD_AXIS, Cell
from ablations.study_file import MAX_RUNS, Arm, Study, expand_arm_shorthand
from ablations.tuned_settings import SearchProvenance, TunedSettings, load_tuned_settings
from experiments.config import (
    Overrides,
    find_yaml,
    flatten_config,
    load_preset,
    load_tuned_overrides,
    resolve_paths,
    setting_categories,
)
from experiments.config.budgets import remove_budget
from experiments.config.plan import REFERENCE_ROWS, Plan
from experiments.runs.planner import Planner, UnsupportedSchemeError
from ioi_lightning.config.yaml_loading import read_yaml
from ioi_lightning.data.clip_index import NoUnseenEpisodesError
from ioi_lightning.errors import InputError, format_list, make_unknown_name_error
from ioi_lightning.models import schemes
from ioi_lightning.plugins.loader import is_plugin
from ioi_lightning.plugins.registry import SCHEMES
from ioi_lightning.recordings.provenance import SeenEpisodes
from ioi_lightning.storage import cache

STUDIES_DIRECTORY = Path(__file__).parent / "studies"
_PATH_KEYS = ("data.path", "data.test_path", "data.mapping", "data.reader", "data.cameras", "backbone.pretrained")
"""A table is identified by the content at these paths, so moving the data does not start a new table."""
_STEPS_KEY = "trainer.max_steps"
_BUDGET_DESCRIPTIONS = {"parameters": "trainable parameter count, to within 10%", "compute": "training compute"}


@dataclass(frozen=True)
class StudyOverrides:
    """The command-line options that take precedence over a study file."""

    preset: str | None = None
    changes: Overrides = field(default_factory=dict)
    """Settings by dotted key. A setting replaces the axis with the same key."""
    arms: Sequence[str] = ()
    """Arm names, scheme names or scheme files to run instead of the study's arms."""
    seeds: Sequence[int] = ()
    plugins: Sequence[str] = ()
    """Scheme files to add as arms."""
    tuned: TunedSettings | None = None
    budgets: Sequence[int] = ()
    """Numbers of optimizer steps to use instead of the study's budgets."""

    @classmethod
    def parse(cls, overrides: StudyOverrides | Mapping[str, Any] | None) -> StudyOverrides:
        """Convert a dictionary of settings, nested or by dotted key, which may also contain this class's fields.

        In the dictionary, ``tuned`` is the output directory of a search.
        """
        if isinstance(overrides, StudyOverrides):
            return overrides
        settings = dict(overrides or {})
        options = {option.name: settings.pop(option.name) for option in fields(cls) if option.name in settings}
        options["changes"] = resolve_paths(settings | options.get("changes", {}), Path(), "overrides")
        for name in options.keys() & {"arms", "seeds", "plugins", "budgets"}:
            values = [options[name]] if isinstance(options[name], str | int | Path) else options[name]
            options[name] = [str(value) if isinstance(value, Path) else value for value in values]
        if options.get("preset"):
            options["preset"] = str(options["preset"])
        if isinstance(options.get("tuned"), str | Path):
            options["tuned"] = load_tuned_settings(Path(options["tuned"]))
        return cls(**options)


class PlannedCell(NamedTuple):
    """A cell of the grid, with the plan of its run."""

    arm: str
    axes: Overrides
    seed: int
    plan: Plan

    @property
    def cell(self) -> Cell:
        """The form in which a study record stores this cell."""
        plan = self.plan
        series = remove_budget(plan).variant_id if BUDGET_AXIS in self.axes else ""
        return Cell(arm=self.arm, axes=self.axes, seed=self.seed, run=plan.id, variant=plan.variant_id, series=series)


class Grid:
    """A validated study, with the command-line overrides applied.

    Args:
        name: The name of a bundled study, or the path of a study file.
        overrides: The command-line options.
        planner: Converts each run's config into its plan.
        is_search: Ignore the preset's per-scheme settings, so that a search starts all arms from the same settings.
    """

    def __init__(self, name: str, overrides: StudyOverrides, planner: Planner, is_search: bool = False) -> None:
        file = find_yaml(name, STUDIES_DIRECTORY, "study")
        self.name = file.stem
        self.location = name
        self.directory = file.parent
        self.study = study = Study.parse(read_yaml(file), file)
        self.overrides = overrides
        self._planner = planner
        preset_file = file.parent / study.preset
        self._preset_name = overrides.preset or (str(preset_file) if preset_file.suffix else study.preset)
        self.preset = load_preset(self._preset_name)
        self._scheme_settings = {} if is_search else load_tuned_overrides(self._preset_name)
        self._budget_overrides: dict[tuple[str, str], Overrides] = {}
        schedule = {"model.schedule": "wsd"} if overrides.budgets or study.budgets else {}
        self._study_settings = schedule | resolve_paths(study.set, self.directory, name)
        self._shared_settings = self._study_settings | overrides.changes
        study_axes = flatten_config(study.axes, name)
        self.axes = {key: values for key, values in study_axes.items() if key not in overrides.changes}
        self._shared_config = self.preset.apply_overrides(self._shared_settings, self.location)
        self._add_budget_axis()
        self._add_fold_axis()
        self.seeds = list(dict.fromkeys(overrides.seeds or study.seeds))
        self.known_arms, self.arms = self._select_arms()
        self.baseline = study.baseline or study.arms[0].name
        self._validate()
        self.notes: list[str] = []
        self._upstream: list[SeenEpisodes] = []
        if overrides.tuned:
            self.notes += overrides.tuned.check_provenance(self.get_provenance(), self._plan_shared_run())
            self.notes += overrides.tuned.describe_edges([arm.name for arm in self.arms])
            self._upstream.append(self._get_search_episodes())
        self.notes += self._describe_budgets()

    @property
    def key(self) -> str:
        """A digest that is equal for commands whose runs belong in one table. It excludes arms, seeds and budgets."""
        ignored_keys = setting_categories.RESULT_INVARIANT_KEYS + _PATH_KEYS
        settings = {
            key: value
            for key, value in setting_categories.get_non_default_settings(self._shared_config).items()
            if not setting_categories.matches_key(key, ignored_keys)
        }
        axes = {key: None if key == BUDGET_AXIS else values for key, values in self.axes.items()}
        return cache.compute_digest(settings, axes, self.overrides.tuned is not None, *self.study.equal)

    @property
    def tuned_settings(self) -> dict[str, Overrides]:
        """The settings from ``--tuned`` by arm, without the keys that the command line or an axis sets."""
        best_trials = self.overrides.tuned.arms if self.overrides.tuned else {}
        overridden_keys = {*self.overrides.changes, *self.axes}
        if BUDGET_AXIS in self.axes:
            overridden_keys.add(_STEPS_KEY)
        return {
            arm.name: {key: value for key, value in best_trials[arm.name].set.items() if key not in overridden_keys}
            for arm in self.arms
            if arm.name in best_trials
        }

    def get_provenance(self) -> SearchProvenance:
        """Return the preset, data, backbone and settings that all arms share."""
        return SearchProvenance.from_plan(self._preset_name, self.preset, self._plan_shared_run())

    def plan_cells(self) -> Iterator[PlannedCell]:
        """Yield every cell of the grid. A fold is skipped if upstream artifacts learned from all its test episodes."""
        skipped_folds: dict[int, NoUnseenEpisodesError] = {}
        for values in product(*self.axes.values()):
            point = dict(zip(self.axes, values))
            try:
                yield from self._plan_point(point)
            except NoUnseenEpisodesError as error:
                if FOLD_AXIS not in point or {point[FOLD_AXIS], *skipped_folds} == set(self.axes[FOLD_AXIS]):
                    raise
                skipped_folds[point[FOLD_AXIS]] = error
        if skipped_folds:
            artifacts = dict.fromkeys(name for error in skipped_folds.values() for name in error.artifacts)
            self.notes.append(
                f"Fold(s) {format_list(skipped_folds)} are not run, because {' or '.join(artifacts)} learned from "
                "their test episodes."
            )

    def plan_run(self, arm: Arm, seed: int, point: Overrides) -> Plan:
        """Plan ``arm`` at the grid ``point``, with the baseline's budget if the study sets ``equal``."""
        if BUDGET_AXIS in point:
            point = dict(point)
            budget = point.pop(BUDGET_AXIS)
            if self._build_plan(arm, seed, point).is_trainable:  # Any other arm has one run for all budgets.
                point[_STEPS_KEY] = budget
        plan = self._build_plan(arm, seed, point)
        if not (self.study.equal and plan.is_trainable):
            return plan
        key = arm.name, plan.variant_id
        if key not in self._budget_overrides:
            self._budget_overrides[key] = self._match_budget(arm, seed, point)
        return self._build_plan(arm, seed, point | self._budget_overrides[key])

    def filter_for_arm(self, settings: Overrides, arm: Arm) -> Overrides:
        """Drop the ``conditioner.*`` settings that only other arms accept.

        An option that no arm accepts is kept, so that validation reports it.
        """

        def has_option(candidate: Arm, key: str) -> bool:
            return key.split(".")[1] in schemes.list_option_names(candidate.scheme)

        def is_applicable(key: str) -> bool:
            if not key.startswith("conditioner."):
                return True
            return has_option(arm, key) or not any(has_option(other, key) for other in self.known_arms.values())

        return {key: value for key, value in settings.items() if is_applicable(key)}

    def check_arms_supported(self, point: Overrides) -> None:
        """Raise ``InputError`` if the data does not provide the controls that an arm needs at the grid ``point``."""
        errors = {}
        for arm in self.arms:
            try:
                self.plan_run(arm, self.seeds[0], point)
            except UnsupportedSchemeError as error:
                errors[arm.name] = error
        if errors:
            first_error = next(iter(errors.values()))
            supported_arms = ",".join(arm.name for arm in self.arms if arm.name not in errors) or "mkai"
            raise InputError(f"{first_error} Or exclude the arm, with --arms {supported_arms}.")

    def _add_budget_axis(self) -> None:
        """Add the budgets as the first axis, so that all arms reach one budget before any starts the next."""
        if BUDGET_AXIS in self.axes:
            raise InputError(f"{self.location}: '{BUDGET_AXIS}' is not a setting. Use the study's key 'budgets'.")
        has_fixed_steps = _STEPS_KEY in self.overrides.changes
        budgets = self.overrides.budgets or (() if has_fixed_steps else self.study.budgets)
        if not budgets:
            return
        arm_keys = [key for arm in self.study.arms for key in flatten_config(arm.set, self.location)]
        if has_fixed_steps or _STEPS_KEY in (*self.axes, *arm_keys):
            raise InputError(
                f"{self.location}: the budgets determine {_STEPS_KEY}, so --set, an axis or an arm cannot. Remove one."
            )
        self.axes = {BUDGET_AXIS: sorted(set(budgets))} | self.axes

    def _add_fold_axis(self) -> None:
        """Add an axis over all cross-validation folds, unless a setting or an axis already selects folds."""
        fold_count = self._shared_config.data.split.folds
        if fold_count > 1 and FOLD_AXIS not in self._shared_settings | self.axes:
            self.axes[FOLD_AXIS] = list(range(fold_count))

    def _select_arms(self) -> tuple[dict[str, Arm], list[Arm]]:
        """Return the arms that the study or the command line names, by name, and the arms to run."""
        declared_arms = [self._resolve_arm_paths(arm, self.directory) for arm in self.study.arms]
        plugin_files = dict.fromkeys([*self.overrides.plugins, *filter(is_plugin, self.overrides.arms)])
        plugin_arms = [self._resolve_arm_paths(Arm(**expand_arm_shorthand(file)), Path()) for file in plugin_files]
        declared_arms += [arm for arm in plugin_arms if arm not in declared_arms]
        declared_names = [arm.name for arm in declared_arms]
        for arm in declared_arms:
            SCHEMES.find_file(arm.scheme)
            if declared_names.count(arm.name) > 1 or arm.name in REFERENCE_ROWS:
                raise InputError(
                    f"{self.location}: the name '{arm.name}' is already in use. Give each arm a unique 'name'."
                )
        available_arms = {name: Arm(name=name, scheme=name) for name in SCHEMES.list_names()}
        available_arms |= dict(zip(declared_names, declared_arms))
        requested_arms = [*self.overrides.arms, *self.overrides.plugins] if self.overrides.arms else []
        requested_names = [Path(name).stem if is_plugin(name) else name for name in requested_arms]
        selected_names = list(dict.fromkeys(requested_names or declared_names))
        for name in selected_names:
            if name not in available_arms:
                raise make_unknown_name_error("arm", name, available_arms)
        known_arms = {name: available_arms[name] for name in declared_names + selected_names}
        return known_arms, [available_arms[name] for name in selected_names]

    def _resolve_arm_paths(self, arm: Arm, directory: Path) -> Arm:
        scheme = resolve_paths({"scheme": arm.scheme}, directory)["scheme"]
        return arm.replace(scheme=scheme, set=resolve_paths(arm.set, directory, self.location))

    def _validate(self) -> None:
        for key, values in self.axes.items():
            if not isinstance(values, list) or not values:
                raise InputError(f"{self.location}: the axis {key} must be a list of values, such as [{values}].")
        arm_keys = [key for arm in self.study.arms for key in arm.set]
        assigned_keys = {*self.axes, *self._shared_settings, *arm_keys}
        for key, replacement in {"seed": "seeds", "scheme": "arms"}.items():
            if key in assigned_keys:
                raise InputError(f"{self.location}: '{key}' cannot be set here. Use {replacement}.")
        if self.baseline not in self.known_arms:
            raise make_unknown_name_error("baseline", self.baseline, self.known_arms, self.location)
        run_count = len(self.arms) * len(self.seeds) * math.prod(map(len, self.axes.values()))
        if run_count > MAX_RUNS:
            raise InputError(
                f"{self.location} has {run_count} runs, over the limit of {MAX_RUNS}. "
                "Use fewer values, or 'ioi search'."
            )

    def _get_search_episodes(self) -> SeenEpisodes:
        """Return the episodes that the search learned from. ``check_provenance`` verifies that it used this split."""
        split_manifest = self._plan_shared_run().clip_index.split_manifest
        return split_manifest.get_seen_episodes("train", "validation").replace(artifact="the search")

    def _describe_budgets(self) -> list[str]:
        """Return notes on the settings that differ between arms because of budget matching or the preset."""
        notes = [
            f"All arms are matched to {self.baseline} in {_BUDGET_DESCRIPTIONS[quantity]}."
            for quantity in self.study.equal
        ]
        scheme_keys = {key for settings in self._scheme_settings.values() for key in settings}
        scheme_keys -= {*self._shared_settings, *self.axes}
        if not scheme_keys or self.overrides.tuned:
            return notes
        keys = format_list(sorted(scheme_keys))
        tuned_arms = [arm.name for arm in self.arms if arm.scheme in self._scheme_settings]
        other_arms = [arm.name for arm in self.arms if arm.name not in tuned_arms and arm.scheme != "none"]
        if tuned_arms:
            notes.append(f"{', '.join(tuned_arms)}: An equal-budget search in the simulator tuned {keys}.")
        if other_arms:
            hint = "run 'ioi search' for all arms before you compare them"
            notes.append(f"{', '.join(other_arms)}: The preset has no tuned {keys}, so {hint}.")
        return notes

    def _plan_shared_run(self) -> Plan:
        """Plan an unconditioned run with the settings that all arms share."""
        return self._planner(self._shared_config.replace(scheme="none", conditioner={}))

    def _plan_point(self, point: Overrides) -> list[PlannedCell]:
        """Plan the arms at the grid ``point``, and the reference rows for each of their test sets and backbones."""
        self.check_arms_supported(point)
        cells = []
        for seed in self.seeds:
            arm_cells = [PlannedCell(arm.name, point, seed, self.plan_run(arm, seed, point)) for arm in self.arms]
            self._check_all_tuned(arm_cells)
            cells += arm_cells
            # Reversed, so that each table's reference rows use the config of its first arm.
            plans = [cell.plan for cell in reversed(arm_cells)]
            for first_plan in {(plan.test_set_id, plan.backbone_id): plan for plan in plans}.values():
                for name in first_plan.reference_rows:
                    config = first_plan.config.replace(scheme=name, conditioner={})
                    cells.append(PlannedCell(name, point, seed, self._planner(config, upstream=self._upstream)))
        return cells

    def _check_all_tuned(self, cells: Sequence[PlannedCell]) -> None:
        tuned = self.overrides.tuned
        if tuned is None:
            return
        if untuned_arms := [cell.arm for cell in cells if cell.plan.is_trainable and cell.arm not in tuned.arms]:
            raise InputError(
                f"--tuned has no settings for {format_list(untuned_arms)}, so the comparison would be biased. "
                "Include every trainable arm in the search."
            )

    def _match_budget(self, arm: Arm, seed: int, point: Overrides) -> Overrides:
        from ablations.budget_matching import match_budget

        def build_plan(overrides: Overrides) -> Plan:
            return self._build_plan(arm, seed, point | overrides)

        baseline_plan = self._build_plan(self.known_arms[self.baseline], seed, point)
        if not baseline_plan.is_trainable:
            raise InputError(
                f"{self.location}: the baseline '{self.baseline}' does not train, so it has no budget to match. "
                "Choose another baseline."
            )
        return match_budget(arm.name, build_plan, baseline_plan, self.study.equal)

    def _build_plan(self, arm: Arm, seed: int, point: Overrides) -> Plan:
        # In order of increasing precedence.
        settings = (
            self._scheme_settings.get(arm.scheme, {})
            | self.filter_for_arm(self._study_settings, arm)
            | arm.set
            | resolve_paths(self.tuned_settings.get(arm.name, {}), self.directory)
            | self.filter_for_arm(self.overrides.changes | resolve_paths(point, self.directory), arm)
            | {"scheme": arm.scheme, "seed": seed}
        )
        return self._planner(self.preset.apply_overrides(settings, self.location), upstream=self._upstream)
