"""Fits a rig's workspace and controls to the training split alone, and caches the results."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from ioi_lightning.controls.base import Control, VectorControl
from ioi_lightning.controls.episode import Episode
from ioi_lightning.controls.rig import Arrays, Rig
from ioi_lightning.data.clip_index import ClipIndex
from ioi_lightning.data.sources import open_sources
from ioi_lightning.errors import format_list
from ioi_lightning.recordings.concat_source import ConcatSource
from ioi_lightning.runtime import notes, progress
from ioi_lightning.storage import cache, revisions

_HIGH_RESOLUTION_SIDE = 320
"""Pixels along the longer side of the frames of ``Episode.read_high_resolution``."""
_ARRAYS_FILE = "arrays.safetensors"
_NOTES_FILE = "notes.json"


def fit_rig(clip_index: ClipIndex, controls: Sequence[type[Control]]) -> Rig:
    """Return the rig for the training split. The workspace and each control's arrays are cached separately."""
    embodiment = clip_index.source.embodiment
    workspace_key = _compute_workspace_key(clip_index)
    arrays, rig_notes = _fit_cached(workspace_key, partial(_fit_workspace, clip_index))
    unfitted_rig = Rig(embodiment, arrays["workspace"])
    fitted = {}
    for control_type in controls:
        key = _compute_control_key(clip_index, workspace_key, control_type)
        fit = partial(_fit_on_training_split, clip_index, unfitted_rig, control_type)
        fitted[control_type.name], control_notes = _fit_cached(key, fit)
        rig_notes += control_notes
    return replace(unfitted_rig, fitted=fitted, notes=tuple(rig_notes))


def _compute_workspace_key(clip_index: ClipIndex) -> str:
    source = clip_index.source
    configured_workspace = None if source.workspace is None else source.workspace.tolist()
    robot = source.embodiment.robot.fingerprint, source.embodiment.joint_names, source.embodiment.held_joints
    training_digest = clip_index.split_manifest.compute_digest("train")
    return cache.compute_digest(revisions.RENDERING, training_digest, robot, configured_workspace)


def _compute_control_key(clip_index: ClipIndex, workspace_key: str, control_type: type[Control]) -> str:
    render = clip_index.settings.render
    camera: object = False
    if control_type.calibrated:
        camera = clip_index.split_manifest.compute_digest("train", include_calibration=True), render.calibration_error
    render_values = [render.to_dict()[name] for name in control_type.render_settings]
    settings = render_values, clip_index.settings.history
    return cache.compute_digest(workspace_key, control_type.compute_identity(), camera, settings)


def _fit_cached(key: str, fit: Callable[[], Arrays]) -> tuple[Arrays, list[str]]:
    """Return the result of ``fit`` and the notes that it emitted, from the cache if possible."""

    def write_entry(directory: Path) -> None:
        emitted_notes: list[str] = []
        with notes.capture_notes(emitted_notes.append):
            arrays = fit()
        save_file({name: np.array(value, order="C") for name, value in arrays.items()}, directory / _ARRAYS_FILE)
        (directory / _NOTES_FILE).write_text(json.dumps(emitted_notes))

    directory = cache.get_or_build("rigs", key, write_entry)
    return load_file(directory / _ARRAYS_FILE), json.loads((directory / _NOTES_FILE).read_text())


def load_training_joints(clip_index: ClipIndex) -> np.ndarray:
    """Return the joints (T, J) of all training segments, concatenated."""
    store = clip_index.store
    segments = clip_index.segments["train"]
    store.prepare_episodes(segment.episode for segment in segments)
    return np.concatenate([store.read_joints(episode)[start:stop] for episode, start, stop in segments])


def _fit_workspace(clip_index: ClipIndex) -> Arrays:
    embodiment = clip_index.source.embodiment
    joints = load_training_joints(clip_index)
    motion_ranges = np.ptp(joints, axis=0)
    if constant_joints := [name for name, extent in zip(embodiment.joint_names, motion_ranges) if extent == 0]:
        notes.emit_note(
            f"{format_list(constant_joints)} never moves in the training episodes. Check that the mapping reads the "
            "correct signal."
        )
    return {"workspace": Rig.from_joints(embodiment, joints, clip_index.source.workspace).workspace}


def _fit_on_training_split(clip_index: ClipIndex, rig: Rig, control_type: type[Control]) -> Arrays:
    progress.report_progress(f"fitting {control_type.name}", 0, 1)
    return fit_control(control_type(rig, clip_index.settings), _TrainingEpisodes(clip_index, control_type.calibrated))


def fit_control(control: Control, examples: Sequence[Episode]) -> Arrays:
    """Return the arrays of ``control.fit``, plus ``mean`` and ``std`` for a vector control."""
    return add_statistics(control, control.fit(examples), examples)


def add_statistics(control: Control, arrays: Arrays, examples: Sequence[Episode]) -> Arrays:
    """Return the fitted ``arrays``, plus for a vector control the ``mean`` and ``std`` of its output with them."""
    if not isinstance(control, VectorControl):
        return arrays
    fitted_control = type(control)(replace(control.rig, fitted={control.name: arrays}), control.data)
    return arrays | fitted_control.compute_statistics(examples)


class _TrainingEpisodes(Sequence[Episode]):
    """The training segments, opened on access, since memory-mapping all of them could exceed the open file limit."""

    def __init__(self, clip_index: ClipIndex, include_calibration: bool) -> None:
        self._clip_index = clip_index
        self._segments = clip_index.segments["train"]
        self._include_calibration = include_calibration

    def __len__(self) -> int:
        return len(self._segments)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        episode, start, stop = self._segments[index]
        store = self._clip_index.store
        calibration = store.read_perturbed_calibration(episode) if self._include_calibration else None
        camera = calibration.rows(slice(start, stop)) if calibration else None
        frames = store.read_frames(episode)[start:stop]
        joints = store.read_joints(episode)[start:stop]
        example = Episode(frames, joints, camera, partial(self._read_high_resolution, episode, start, stop))
        if not self._clip_index.settings.commanded:
            return example
        return example._replace(read_measured_joints=partial(self._read_measured_joints, episode, start, stop))

    def _read_measured_joints(self, episode: int, start: int, stop: int) -> np.ndarray:
        return self._clip_index.source.read_trajectory(episode)[:: self._clip_index.settings.frame_stride][start:stop]

    @cached_property
    def _high_resolution_source(self) -> ConcatSource:
        settings = self._clip_index.settings
        source = self._clip_index.source
        aspect_ratio = settings.size[1] / settings.size[0] if settings.is_simulated else source.sources[0].aspect_ratio
        camera_count = len(source.cameras)
        height = round(_HIGH_RESOLUTION_SIDE / max(aspect_ratio, 1))
        width = camera_count * round(_HIGH_RESOLUTION_SIDE * min(aspect_ratio, 1) / camera_count)
        return open_sources(settings.replace(size=(height, width), test_path=None), allow_unmatched_patterns=True)

    def _read_high_resolution(self, episode: int, start: int, stop: int) -> Iterable[np.ndarray]:
        return self._high_resolution_source.read_episode(episode).slice_frames(start, stop).frames
