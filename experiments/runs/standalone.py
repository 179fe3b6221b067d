"""Train and evaluate one run outside a study: ``ioi fit``, ``validate``, ``test`` and ``predict``."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import lightning

from experiments.config import RunConfig, flatten_config, hardware, load_preset
from experiments.config.budgets import compute_stable_id
from experiments.config.plan import Plan
from experiments.config.setting_categories import (
    RESULT_INVARIANT_KEYS,
    SAMPLING_KEYS,
    TRAINING_ONLY_KEYS,
    get_weight_settings,
    list_differing_keys,
    matches_key,
)
from experiments.runs.checkpoint_selection import describe_checkpoint, open_checkpoint
from experiments.runs.directory import CONFIG_FILE, EXTENSION_PREFIX, RunDirectory
from experiments.runs.export_repair import repair_export
from experiments.runs.planner import Planner
from experiments.runs.prediction_writer import PredictionVideoWriter
from experiments.runs.run import Run
from experiments.runs.stable_phase import copy_stable_checkpoint, list_shorter_runs
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.data.held_out import resolve_split_manifest
from ioi_lightning.data.splits.manifest import SplitManifest, SplitName
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.models.builder import read_stored_rig, read_stored_split_manifest
from ioi_lightning.models.schemes import Scheme
from ioi_lightning.runtime.notes import emit_note
from ioi_lightning.storage import cache
from ioi_lightning.storage.exports import SPLIT_FILE, StoredModel

EvaluationMode = Literal["validate", "test", "predict"]


class EvaluationOutput(NamedTuple):
    """The directory that ``evaluate_run`` wrote into, and the metrics, which are empty for ``"predict"``."""

    directory: Path
    metrics: dict[str, float]


def load_stored_config(directory: Path) -> RunConfig | None:
    """Return the config of the run in ``directory``, or None. A ``config.yaml`` without a run record is ignored."""
    config_path = directory / CONFIG_FILE
    if RunDirectory(directory).record and config_path.exists():
        return load_preset(str(config_path))
    return None


def fit_run(config: RunConfig, directory: Path, callbacks: Sequence[lightning.Callback] = ()) -> Path:
    """Train a run in ``directory``, or resume it with its stored split. Return the directory of the export.

    With another ``trainer.max_steps``, a run with the schedule wsd is extended in a subdirectory, and is itself kept.
    """
    run_directory = base_run = RunDirectory(directory)
    plan = _plan_resumed_run(config, run_directory) if run_directory.record else Planner()(config)
    if plan.is_reference:
        raise InputError(f"'{config.scheme}' is a reference row, and has no model. Choose a scheme.")
    if base_run.record and base_run.record.weights not in ("", plan.weights_id):
        run_directory = RunDirectory(_get_extension_path(directory, config))
    run_directory.initialize(plan, base_run.record.arm if base_run.record else Path(config.scheme).stem)
    related_runs = [base_run, *map(RunDirectory, directory.glob(f"{EXTENSION_PREFIX}*"))]
    copy_stable_checkpoint(run_directory, list_shorter_runs(plan, related_runs))
    _emit_notes(plan.notes)
    if repair_message := repair_export(plan, run_directory):
        emit_note(repair_message)
    with Run(plan, run_directory.path, callbacks, shared_backbone_directory=base_run.backbone_directory) as run:
        _emit_notes(run.model.rig.notes)
        run.fit()
    return run_directory.export_directory


def evaluate_run(
    config: RunConfig,
    directory: Path,
    mode: EvaluationMode,
    callbacks: Sequence[lightning.Callback] = (),
    checkpoint_path: Path | None = None,
) -> EvaluationOutput:
    """Score the trained model in ``directory`` under ``config``, or write its predictions.

    The output goes into the subdirectory ``<mode>``. If the settings, data, code or precision differ from those of the
    run, it goes into ``<mode>-<id>``, so that no earlier result is replaced. So does that of ``checkpoint_path``,
    which is one of the run's checkpoints. The ``trainer.max_steps`` of an extension selects that extension.
    """
    if _get_extension_path(directory, config).is_dir():
        directory = _get_extension_path(directory, config)
    elif extension_names := sorted(path.name for path in directory.glob(f"{EXTENSION_PREFIX}*")):
        emit_note(f"The run has the extension(s) {format_list(extension_names)}. Select one with --trainer.max_steps.")
    run_directory = RunDirectory(directory)
    record = run_directory.record
    stored_config = load_stored_config(directory)
    if not (record and stored_config and (run_directory.is_trained or checkpoint_path)):
        command = f"ioi fit --out {shlex.quote(str(directory))}"
        raise InputError(f"{directory} contains no trained model. Run '{command}' first.")
    changed_keys = list_differing_keys(stored_config, config)
    if training_keys := [key for key in changed_keys if matches_key(key, TRAINING_ONLY_KEYS)]:
        raise InputError(
            f"{format_list(training_keys)} cannot change once a model is trained. Omit it, or train a new run."
        )

    planner = Planner()
    plan = planner(config, _load_split_manifest(run_directory, config, planner))
    plan = replace(plan, stored_weights_id=record.weights or record.id)
    notes = []
    checkpoint = None
    if checkpoint_path:
        checkpoint = open_checkpoint(checkpoint_path, plan, stored_config)
        plan = replace(plan, stored_weights_id=cache.digest_files([checkpoint_path])[: len(record.id)])
        notes += describe_checkpoint(checkpoint)
    if record.identity not in ("", plan.identity):
        notes.append("The model was trained with other code or options of its scheme or controls than it is run with.")
    precision = hardware.get_precision(config.trainer)
    cost = StoredModel(run_directory.export_directory).record.cost if run_directory.is_trained else None
    train_precision = cost.precision if cost else precision
    if train_precision != precision:
        notes.append(f"The model was trained in {train_precision} precision, and is run in {precision}.")

    split: SplitName = "validation" if mode == "validate" else "test"
    has_stored_settings = all(matches_key(key, RESULT_INVARIANT_KEYS) for key in changed_keys) or plan.id == record.id
    has_stored_settings &= checkpoint is None
    scores_id = plan.get_scores_id(split)
    scores_directory = _select_scores_directory(directory, mode, scores_id, has_stored_settings)
    if train_precision != precision or _has_other_precision(scores_directory, precision):
        scores_id = cache.compute_digest(scores_id, precision)[: len(scores_id)]
        scores_directory = _select_scores_directory(directory, mode, scores_id, has_stored_settings)

    _emit_notes(plan.notes + notes)
    if mode == "predict":
        callbacks = [*callbacks, PredictionVideoWriter(scores_directory.path)]
    with Run(plan, directory, callbacks, scores_directory.path, checkpoint=checkpoint) as run:
        _emit_notes(run.model.rig.notes)
        scores_directory.initialize(plan, record.arm, scores_id, tuple(notes))
        if mode == "predict":
            run.trainer.predict(run.model, datamodule=run.data, return_predictions=False)
            return EvaluationOutput(scores_directory.path, {})
        return EvaluationOutput(scores_directory.path, run.score(split))


def _get_extension_path(directory: Path, config: RunConfig) -> Path:
    return directory / f"{EXTENSION_PREFIX}{config.trainer.max_steps}"


def _make_mismatch_error(run_directory: RunDirectory, config: RunConfig) -> InputError:
    """Return the error for a ``config`` that would train other weights than the run, with the settings that differ."""
    stored_config = load_stored_config(run_directory.path) or config
    ignored_keys = (*RESULT_INVARIANT_KEYS, *SAMPLING_KEYS, "metrics.", "data.auto")
    keys = [key for key in list_differing_keys(stored_config, config) if not matches_key(key, ignored_keys)]
    if not keys:
        return InputError(
            f"{run_directory.path} contains a run with the same settings, but its data, its backbone or the code of "
            "its scheme has changed. Restore them, or use another --out."
        )
    stored_values = flatten_config(stored_config.to_dict())
    values = flatten_config(config.to_dict())
    differences = format_list((f"{key} is {stored_values.get(key)} and not {values.get(key)}" for key in keys), 8)
    hint = " Only a run with model.schedule=wsd can be extended." if keys == ["trainer.max_steps"] else ""
    return InputError(
        f"{run_directory.path} contains a run with other settings: {differences}.{hint} Use another --out."
    )


def _plan_resumed_run(config: RunConfig, run_directory: RunDirectory) -> Plan:
    """Plan ``config`` with the stored split. Raise ``InputError`` unless it resumes or extends the run."""
    record = run_directory.record
    assert record is not None
    planner = Planner()
    split_manifest = _load_split_manifest(run_directory, config, planner)
    if split_manifest and split_manifest.settings != config.data.split:
        raise _make_mismatch_error(run_directory, config)
    plan = planner(config, split_manifest)
    mismatch_error = _make_mismatch_error(run_directory, plan.config)
    stored_config = load_stored_config(run_directory.path)
    if not plan.clip_index.has_all_training_episodes:
        raise mismatch_error
    if stored_config and stored_config.data.sim != plan.config.data.sim:
        raise mismatch_error
    if not record.weights:  # format 1 has no weights id, so compare the settings
        if stored_config is None or _get_training_inputs(stored_config) != _get_training_inputs(plan.config):
            raise mismatch_error
        _upgrade_format_1_run(plan, run_directory, record.arm)
    elif record.weights != plan.weights_id and not (record.stable_id and record.stable_id == compute_stable_id(plan)):
        raise mismatch_error

    if new_episode_count := _count_episodes_outside_split(plan):
        emit_note(
            f"{new_episode_count} episode(s) are not part of this run's split. To train on them too, use another --out."
        )
    return plan


def _get_training_inputs(config: RunConfig) -> object:
    return Scheme(config.scheme, config.conditioner).identity, config.seed, get_weight_settings(config)


def _upgrade_format_1_run(plan: Plan, run_directory: RunDirectory, arm: str) -> None:
    """Make an unfinished run of release 0.2.0 resumable: copy its checkpoint's backbone, and rewrite its record."""
    if run_directory.is_trained:
        return
    if run_directory.checkpoint_path.exists() and not plan.pretrained:
        checkpoint = StoredModel(run_directory.checkpoint_path)
        BackboneSource(checkpoint.config.backbone).copy_to(run_directory.backbone_directory)
    run_directory.write_record(plan, arm)


def _count_episodes_outside_split(plan: Plan) -> int:
    source = plan.clip_index.source
    members_by_episode = plan.clip_index.split_manifest.find_matching_members(source)
    return sum(not members for members in members_by_episode[: source.main_episode_count])


def _load_split_manifest(run_directory: RunDirectory, config: RunConfig, planner: Planner) -> SplitManifest | None:
    """Return the run's split, from ``split.json``, its export or its checkpoint. Return None if it has none of them."""
    manifest_path = run_directory.path / SPLIT_FILE
    if manifest_path.exists():
        return SplitManifest.read(manifest_path)
    if run_directory.is_trained:
        stored = StoredModel(run_directory.export_directory)
    elif run_directory.checkpoint_path.exists():
        stored = StoredModel(run_directory.checkpoint_path)
    else:
        return None
    return resolve_split_manifest(
        read_stored_split_manifest(stored),
        stored.record.arguments.data,
        read_stored_rig(stored),
        planner.open_source(config.data),
    )


def _select_scores_directory(
    run_path: Path, mode: EvaluationMode, scores_id: str, has_stored_settings: bool
) -> RunDirectory:
    """Return ``<mode>`` if it has these scores, or is unused and the settings are the run's. Otherwise add the id."""
    default_directory = RunDirectory(run_path / mode)
    has_same_id = default_directory.record is not None and default_directory.record.id == scores_id
    if has_same_id or (has_stored_settings and default_directory.is_unused):
        return default_directory
    return RunDirectory(run_path / f"{mode}-{scores_id}")


def _has_other_precision(scores_directory: RunDirectory, precision: str) -> bool:
    """Return whether ``scores_directory`` has a readable result that was not computed in ``precision``."""
    try:
        return scores_directory.result.precision != precision
    except InputError:
        return False


def _emit_notes(notes: Sequence[str]) -> None:
    for note in notes:
        emit_note(note)
