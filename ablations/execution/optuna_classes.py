"""Find and instantiate the Optuna sampler or pruner that a study file names."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from pydoc import locate
from typing import Any, Literal

import optuna

from experiments.config import ClassSpec
from ioi_lightning.errors import InputError, make_unknown_name_error

type Kind = Literal["sampler", "pruner"]
type ArgumentAdapter = Callable[[type, dict[str, Any]], dict[str, Any]]
"""Takes a class and the ``init_args`` of its spec, and returns the arguments to call it with."""

_BASE_CLASSES = {"sampler": optuna.samplers.BaseSampler, "pruner": optuna.pruners.BasePruner}


def instantiate_optuna_class(spec: ClassSpec, kind: Kind, adapt_arguments: ArgumentAdapter) -> Any:
    """Return an instance of ``spec``. An argument with a ``class_path``, such as a wrapped pruner, is instantiated."""
    optuna_class = _find_class(spec.class_path, kind)
    arguments = dict(spec.init_args)
    for name, value in arguments.items():
        if isinstance(value, Mapping) and "class_path" in value:
            nested_spec = ClassSpec.parse(value, f"search.{kind}.init_args.{name}")
            arguments[name] = instantiate_optuna_class(nested_spec, kind, adapt_arguments)
    try:
        with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
            return optuna_class(**adapt_arguments(optuna_class, arguments))
    except (TypeError, ValueError, ImportError) as error:
        raise InputError(
            f"search.{kind}: {spec.class_path} cannot be instantiated: {str(error).rstrip('.')}. Check its init_args."
        ) from None


def create_pruner(spec: ClassSpec, validation_interval: int, max_steps: int) -> optuna.pruners.BasePruner:
    """Return the pruner of ``spec``. Its resource is the optimizer step, and a trial reports at each validation."""
    defaults: dict[type, dict[str, int]] = {
        optuna.pruners.MedianPruner: {"n_startup_trials": 3},
        optuna.pruners.HyperbandPruner: {
            "min_resource": min(validation_interval, max_steps),
            "max_resource": max_steps,
        },
        optuna.pruners.SuccessiveHalvingPruner: {"min_resource": min(validation_interval, max_steps)},
    }
    return instantiate_optuna_class(spec, "pruner", lambda cls, arguments: defaults.get(cls, {}) | arguments)


def _find_class(name: str, kind: Kind) -> type:
    """Accept an import path, a class name such as ``HyperbandPruner``, or a short name such as ``hyperband``."""

    def shorten(class_name: str) -> str:
        short_name = class_name.lower().replace("_", "").replace("-", "").removesuffix(kind)
        return "none" if short_name == "nop" else short_name

    module = getattr(optuna, f"{kind}s")
    classes = {shorten(export): getattr(module, export) for export in module.__all__ if export.lower().endswith(kind)}
    classes = {short_name: cls for short_name, cls in classes.items() if not inspect.isabstract(cls)}
    optuna_class = locate(name) if "." in name else classes.get(shorten(name))
    if not (inspect.isclass(optuna_class) and issubclass(optuna_class, _BASE_CLASSES[kind])):
        raise make_unknown_name_error(kind, name, classes, f"search.{kind}")
    return optuna_class
