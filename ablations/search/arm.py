"""The Optuna study of one arm: its search space, objectives and sampler."""

import inspect
import json
import math
import warnings
from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from ablations.console import error_console
from ablations.execution.optuna_classes import create_pruner, instantiate_optuna_class
from ablations.study import Grid
from ablations.study_file import Arm, SearchDimension
from experiments.config import ClassSpec, Overrides, flatten_config, resolve_paths
from experiments.config.plan import Plan
from experiments.reporting.filenames import slugify
from ioi_lightning.errors import InputError, format_list, make_unknown_name_error
from ioi_lightning.evaluation import metric
from ioi_lightning.plugins.loader import is_plugin
from ioi_lightning.plugins.registry import METRICS
from ioi_lightning.storage import cache

_STARTUP_TRIAL_COUNT = 5
_EVALUATION_KEY_PREFIXES = ("metrics.", "data.split", "data.validation")
"""Trials that differ in these settings have incomparable objective values."""


class ArmSearch:
    """The search of one arm. The constructor validates the search space, and does not access the storage."""

    def __init__(self, grid: Grid, arm: Arm) -> None:
        self.grid = grid
        self.arm = arm
        self._metric_overrides: Overrides = {}
        self._resolve_objectives(self.plan_trial({}))
        self.base_plan = self.plan_trial({})
        self.space = self._build_space()
        # Optuna stores only scalar choices, so dimensions with other choices are encoded as JSON.
        self._scalar_keys = {key for key, dimension in self.space.items() if all(map(_is_scalar, dimension.choices))}
        self._validate()
        self._digest = self._compute_digest()

    def plan_trial(self, settings: Overrides) -> Plan:
        """Plan the arm with the sampled ``settings``, at the study's first seed."""
        return self.grid.plan_run(self.arm, self.grid.seeds[0], settings | self._metric_overrides)

    def open_study(self, storage: optuna.storages.BaseStorage) -> None:
        """Create or load the Optuna study in ``storage``, and assign it to ``self.study``.

        It is named after the arm. If a search with other settings has that name, a digest of the settings is appended.
        """
        name = slugify(self.arm.name)
        unique_name = f"{name}-{self._digest}"
        digests = {summary.study_name: summary.user_attrs.get("digest") for summary in storage.get_all_studies()}
        if unique_name in digests or digests.get(name, self._digest) != self._digest:
            name = unique_name
            error_console.print(f"Note: The Optuna study of this search for {self.arm.name} is named {name}.")
        self.study = optuna.create_study(
            storage=storage, study_name=name, directions=self._directions, load_if_exists=True
        )
        if not self.study.user_attrs:
            self.study.set_user_attr("digest", self._digest)
            self.study.set_user_attr("arm", self.arm.name)
            with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
                self.study.set_metric_names(self.objectives)

    def create_trial(self) -> optuna.Trial:
        """Add a trial to the study. A sampler such as ``GridSampler`` assigns its point at this time."""
        self.study.sampler = self._create_sampler(len(self.study.trials))
        return self.study.ask()

    def finish_trial(self, trial_number: int, state: TrialState, values: Sequence[float] | None = None) -> None:
        """Store the outcome of a trial."""
        self.study.sampler = self._create_sampler(trial_number)
        try:
            self.study.tell(trial_number, values, state)
        except RuntimeError as error:
            # An exhaustive sampler calls Study.stop after its last point, which raises outside Study.optimize.
            if "Study.stop" not in str(error):
                raise

    def suggest_settings(self, trial: optuna.Trial) -> Overrides:
        """Sample the settings of ``trial``. A resumed trial keeps its values."""
        self.study.sampler = self._create_sampler(trial.number)
        for key, dimension in self.space.items():
            if dimension.choices:
                trial.suggest_categorical(key, self._encode_choices(key))
            elif isinstance(dimension.low, int) and isinstance(dimension.high, int) and self._is_integer_setting(key):
                trial.suggest_int(key, dimension.low, dimension.high, log=dimension.log)
            else:
                trial.suggest_float(key, dimension.low, dimension.high, log=dimension.log)
        return self.get_settings(trial)

    def get_settings(self, trial: optuna.Trial | FrozenTrial) -> Overrides:
        """Return the decoded parameters of ``trial``."""
        return {key: value if key in self._scalar_keys else json.loads(value) for key, value in trial.params.items()}

    def find_best_trial(self) -> FrozenTrial | None:
        """Return the Pareto-optimal trial with the best first objective, or None if no trial is complete."""
        sign = 1 if self._directions[0] == "minimize" else -1
        return min(self.study.best_trials, key=lambda trial: sign * trial.values[0], default=None)

    def list_edge_keys(self, trial: FrozenTrial) -> list[str]:
        """Return the settings whose value in ``trial`` lies at the edge of the search space."""
        return [key for key, value in self.get_settings(trial).items() if self.space[key].is_at_edge(value)]

    def _compute_digest(self) -> str:
        """Hash everything that makes trials comparable. Studies of earlier releases have this digest in their name."""
        search = self.grid.study.search
        dimensions = {key: dimension.to_dict() for key, dimension in self.space.items()}
        pruner = search.pruner.to_dict() if search.pruner.init_args else search.pruner.class_path
        sampler = [search.sampler.to_dict()] if search.sampler else []
        scores_id = self.base_plan.get_scores_id("validation")
        return cache.compute_digest(scores_id, dimensions, self.objectives, pruner, *sampler)[:8]

    def _create_sampler(self, trial_number: int) -> optuna.samplers.BaseSampler:
        """Return the sampler for one trial. Its seed depends on ``trial_number``, so a resumed search repeats none."""

        def adapt_arguments(sampler_class: type, arguments: dict[str, Any]) -> dict[str, Any]:
            search_seed = self.base_plan.config.seed if arguments.get("seed") is None else int(arguments["seed"])
            trial_seed = (search_seed * 7919 + trial_number) % 2**32
            # These two samplers index a single sequence, so they need the same seed in all trials.
            if sampler_class is optuna.samplers.GridSampler:
                return {"search_space": self._get_grid(), "seed": search_seed} | arguments
            if sampler_class is optuna.samplers.QMCSampler:
                independent_sampler = optuna.samplers.RandomSampler(seed=trial_seed)
                defaults = {"independent_sampler": independent_sampler, "warn_independent_sampling": False}
                return defaults | {"seed": search_seed} | arguments
            has_seed = "seed" in inspect.signature(sampler_class).parameters
            return arguments | ({"seed": trial_seed} if has_seed else {})

        spec = self.grid.study.search.sampler
        if spec is None:
            spec = ClassSpec(class_path="tpe", init_args={"n_startup_trials": _STARTUP_TRIAL_COUNT})
            if grid_point := self._get_grid_point(trial_number):
                init_args = {"fixed_params": grid_point, "base_sampler": spec.to_dict()}
                spec = ClassSpec(class_path="partial_fixed", init_args=init_args)
        return instantiate_optuna_class(spec, "sampler", adapt_arguments)

    def _get_grid(self) -> dict[str, list[Any]]:
        if range_keys := [key for key, dimension in self.space.items() if not dimension.choices]:
            raise InputError(f"a grid needs a list of choices for {format_list(range_keys)}, and not a range.")
        return {key: self._encode_choices(key) for key in self.space}

    def _resolve_objectives(self, plan: Plan) -> None:
        """Find the metric that computes each objective, and its direction.

        An objective is a metric's file, or a column of a bundled metric or of a metric that ``plan`` names.
        """
        key = "metrics.validation"
        requested_names = resolve_paths({key: self.grid.study.search.objectives}, self.grid.directory)[key]
        settings = plan.config.metrics
        metric_names = [*METRICS.list_names(), *settings.test, *settings.validation]
        metric_names += filter(is_plugin, requested_names)
        plugins = {name: metric.MetricPlugin(name) for name in metric_names}
        metric_by_column = {column: name for name, plugin in plugins.items() for column in plugin.columns}
        self.objectives = [Path(name).stem if is_plugin(name) else name for name in requested_names]
        self._directions: list[Any] = []
        for objective in self.objectives:
            if objective not in metric_by_column:
                known_names = [*metric_by_column, "FILE.py"]
                raise make_unknown_name_error("objective", objective, known_names, self.grid.location)
            column = plugins[metric_by_column[objective]].columns[objective]
            self._directions.append("minimize" if column.better == "lower" else "maximize")
        self._metric_overrides = {key: list(dict.fromkeys(metric_by_column[name] for name in self.objectives))}

    def _build_space(self) -> dict[str, SearchDimension]:
        """Return the arm's dimensions. Shared dimensions that the command line sets are excluded."""
        search = self.grid.study.search
        shared_space = self.grid.filter_for_arm(search.space, self.arm)
        space = {key: dimension for key, dimension in shared_space.items() if key not in self.grid.overrides.changes}
        space |= search.arm_spaces.get(self.arm.name, {})
        lr = self.base_plan.config.model.lr
        return space or {"model.lr": SearchDimension(low=lr / 5, high=lr * 5, log=True)}

    def _validate(self) -> None:
        trainer = self.base_plan.config.trainer
        try:
            self._try_sampler()
            create_pruner(self.grid.study.search.pruner, trainer.val_check_interval, trainer.max_steps)
        except InputError as error:
            raise InputError(f"{self.grid.location}: {error}") from None
        if trainer.world_size > 1:
            raise InputError(
                "A trial runs on one device. Set trainer.devices=1, and use --workers for parallel trials."
            )
        for key, dimension in self.space.items():
            for value in dimension.choices or (dimension.low, dimension.high):
                changes_test_set = self.plan_trial({key: value}).test_set_id != self.base_plan.test_set_id
                if changes_test_set or key.startswith(_EVALUATION_KEY_PREFIXES):
                    raise InputError(
                        f"{self.grid.location}: {key} changes the evaluation clips or metrics, so its trials cannot "
                        "be compared. Make it an axis."
                    )

    def _try_sampler(self) -> None:
        """Sample in memory, because some samplers check the space or import their library only when they sample."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.study = optuna.create_study(directions=self._directions)
        for value in range(3):
            try:
                trial = self.create_trial()
                self.suggest_settings(trial)
                self.finish_trial(trial.number, TrialState.COMPLETE, [value] * len(self.objectives))
            except InputError:
                raise
            except (ValueError, ImportError) as error:
                raise InputError(f"search.sampler cannot sample this space: {error} Choose another.") from None

    def _encode_choices(self, key: str) -> list[Any]:
        return [choice if key in self._scalar_keys else json.dumps(choice) for choice in self.space[key].choices]

    def _get_grid_point(self, trial_number: int) -> Overrides:
        """Return a trial's parameters in a grid search, which is used if ``search.trials`` covers all combinations.

        The result is empty if the space has a range or is too large, or if the grid is exhausted.
        """
        choices = [self._encode_choices(key) for key in self.space]
        point_count = math.prod(map(len, choices))
        if not trial_number < point_count <= self.grid.study.search.trials:
            return {}
        values = next(islice(product(*choices), trial_number, None))
        return dict(zip(self.space, values))

    def _is_integer_setting(self, key: str) -> bool:
        return isinstance(flatten_config(self.base_plan.config.to_dict()).get(key), int)


def _is_scalar(choice: Any) -> bool:
    return isinstance(choice, str | int | float | None)
