"""Write the results of a search: trials.csv, best.yaml and Optuna's plots."""

import warnings
from collections.abc import Sequence
from typing import Any

import optuna
import yaml
from optuna.trial import TrialState

from ablations.console import error_console, print_table
from ablations.labels import format_value
from ablations.search.arm import ArmSearch
from ablations.tuned_settings import BEST_FILE, BestTrial, TunedSettings, read_best_file
from experiments.reporting.filenames import slugify
from experiments.reporting.spreadsheet import format_csv
from ioi_lightning.storage import cache
from ioi_lightning.storage.manifest import OutputManifest

TRIALS_FILE = "trials.csv"
RESULT_FILES = (TRIALS_FILE, BEST_FILE, "plots/*-history.png", "plots/*-importance.png")
_TRIAL_ATTRIBUTES = ("number", "value", "datetime_start", "datetime_complete", "duration", "params", "state")


def write_results(
    searches: Sequence[ArmSearch], storage: optuna.storages.BaseStorage, owner: str, manifest: OutputManifest
) -> None:
    """Write the result files of ``searches``, and print each arm's best trial.

    Arms from earlier searches stay in best.yaml if they had the same settings. Otherwise their files are archived.
    """
    grid = searches[0].grid
    provenance = grid.get_provenance()
    settings_digest = cache.compute_digest(grid.key, provenance.data.digest, provenance.backbone.digest)
    best_trials = {}
    if (manifest.directory / BEST_FILE).exists():
        previous = read_best_file(manifest.directory / BEST_FILE)
        if previous.settings_digest == settings_digest:
            best_trials = dict(previous.arms)
        else:
            _archive_results(manifest, slugify(previous.settings_digest))
    for search in searches:
        if trial := search.find_best_trial():
            best_trials[search.arm.name] = BestTrial(
                trials=len(search.study.trials),
                validation=dict(zip(search.objectives, trial.values)),
                set=search.get_settings(trial),
                at_edge=tuple(search.list_edge_keys(trial)),
                study=search.study.study_name,
            )
            _write_plots(search, manifest)
    tuned = TunedSettings(settings_digest=settings_digest, provenance=provenance, arms=best_trials)
    manifest.write(TRIALS_FILE, format_csv(_build_trial_rows(searches, storage, owner)))
    manifest.write(BEST_FILE, yaml.safe_dump(tuned.to_dict(), sort_keys=False))
    header = ["arm", "complete", "pruned", "diverged", ", ".join(searches[0].objectives), "settings"]
    print_table("Best on validation clips", header, map(_format_summary_row, searches))
    for note in tuned.describe_edges([search.arm.name for search in searches]):
        error_console.print(f"Note: {note}")


def _archive_results(manifest: OutputManifest, archive_name: str) -> None:
    """Move the result files to ``earlier/<archive_name>``."""
    for name in manifest.list_unmodified():
        if not name.startswith("earlier/"):
            file = manifest.directory / name
            manifest.write(f"earlier/{archive_name}/{name}", file.read_bytes())
            file.unlink()


def _build_trial_rows(
    searches: Sequence[ArmSearch], storage: optuna.storages.BaseStorage, owner: str
) -> list[dict[str, Any]]:
    """Return a row for each trial of ``searches``, and then of the other studies that have trials of ``owner``."""
    studies = {search.study.study_name: (search.arm.name, search.study) for search in searches}
    for study_name in optuna.get_all_study_names(storage):
        study = optuna.load_study(study_name=study_name, storage=storage)
        if any(trial.user_attrs.get("owner") == owner for trial in study.get_trials(deepcopy=False)):
            studies.setdefault(study_name, (study.user_attrs.get("arm") or study_name.rpartition("-")[0], study))
    rows = []
    for study_name, (arm, study) in studies.items():
        objectives = study.metric_names or []
        table = study.trials_dataframe(_TRIAL_ATTRIBUTES).astype(object)
        # Optuna names these columns after the objectives, which can differ between the studies of one file.
        columns = {f"values_{name}": f"values_{index}" for index, name in enumerate(objectives)}
        table = table.rename(columns=columns | {f"value_{name}": "value" for name in objectives})
        for row in table.where(table.notna(), None).to_dict("records"):
            rows.append({"arm": arm, **row, "objectives": ",".join(objectives), "study": study_name})
    return rows


def _format_summary_row(search: ArmSearch) -> list[str]:
    states = [trial.state for trial in search.study.trials]
    counts = [str(states.count(state)) for state in (TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL)]
    trial = search.find_best_trial()
    if trial is None:
        return [search.arm.name, *counts, "", "no trial finished"]
    settings = ", ".join(f"{key}={format_value(value)}" for key, value in search.get_settings(trial).items())
    return [search.arm.name, *counts, format_value(trial.values), settings]


def _write_plots(search: ArmSearch, manifest: OutputManifest) -> None:
    """Plot each objective's optimization history and, if its values vary, the parameter importances."""
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot
    from optuna.visualization.matplotlib import plot_optimization_history, plot_param_importances

    complete_trials = search.study.get_trials(states=[TrialState.COMPLETE])
    for index, objective in enumerate(search.objectives):
        options: dict[str, Any] = {"target_name": objective}
        if len(search.objectives) > 1:
            options["target"] = lambda trial, index=index: trial.values[index]
        plot_functions: dict[str, Any] = {"history": plot_optimization_history}
        if len({trial.values[index] for trial in complete_trials}) > 1:
            plot_functions["importance"] = plot_param_importances
        for plot_name, plot_function in plot_functions.items():
            file_name = f"plots/{slugify(search.arm.name)}-{slugify(objective)}-{plot_name}.png"
            with warnings.catch_warnings(action="ignore"), manifest.atomic_write(file_name) as file:
                axes = plot_function(search.study, **options)
                axes.figure.savefig(file, bbox_inches="tight")
            pyplot.close("all")
