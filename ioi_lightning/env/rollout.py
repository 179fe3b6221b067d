"""Autoregressive generation, chunk by chunk. A rollout stores only the frames that condition the next chunk."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ioi_lightning.controls.base import Control, ControlInputs
from ioi_lightning.data.clips import get_clip_frame_indices
from ioi_lightning.data.inputs import build_head_batch
from ioi_lightning.data.tracks import FRAMES
from ioi_lightning.env.initial_state import InitialState
from ioi_lightning.env.inputs import check_joints, encode_clips, encode_prompts
from ioi_lightning.errors import InputError
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.render.camera import Calibration
from ioi_lightning.runtime.parallel import parallel_map

Tracks = dict[str, np.ndarray]
"""Arrays (B, T, ...) by track name: ``FRAMES``, the joints, the camera, and each part of each control."""

_JOINTS = "joint values"
"""The track name of the joints. The space keeps it distinct from every control's name."""
_CAMERA_TRACKS = ("camera intrinsics", "camera extrinsics")
"""The track names of the fields of the recorded ``Calibration``, if a control needs it."""


def _concatenate_tracks(first: Tracks, second: Tracks) -> Tracks:
    return {name: np.concatenate([track, second[name]], 1) for name, track in first.items()}


def _select_frames(tracks: Tracks, frame_indices: slice | np.ndarray) -> Tracks:
    return {name: track[:, frame_indices] for name, track in tracks.items()}


def _stack_cameras(calibrations: Sequence[Any], frame_count: int) -> Tracks:
    """Return the camera tracks (B, frame_count, ...) of B calibrations, each of one frame or of all."""
    return {
        name: np.stack([np.broadcast_to(array, (frame_count, *array.shape[1:])) for array in arrays])
        for name, arrays in zip(_CAMERA_TRACKS, zip(*calibrations))
    }


def _infer_camera(control: Control, state: InitialState) -> Calibration:
    return control.infer_camera(state.frames, state.joints)


class Rollout:
    """A batch of rollouts that advance together. It needs neither the training data nor the URDF.

    Args:
        initial_states: One for each rollout of the batch.
    """

    def __init__(self, model: WorldModel, initial_states: Sequence[InitialState]) -> None:
        self.model = model
        self._initial_states = initial_states
        data = model.data
        shape = (data.history, *data.size, 3)
        for state in initial_states:
            if state.frames.dtype != np.uint8 or state.frames.shape != shape:
                raise InputError(
                    f"The history is {state.frames.dtype} {state.frames.shape}. This model takes uint8 {shape}."
                )
            check_joints(model, state.joints, data.history)
        # Cameras are inferred once, from real frames, so that errors in generated frames do not propagate to them.
        self._inferred_cameras = {
            name: list(parallel_map(partial(_infer_camera, part), initial_states))
            for name, part in model.controls.parts.items()
            if part.infers_camera
        }
        prompts = [
            model.get_prompt(state.instruction) if state.prompt is None else state.prompt for state in initial_states
        ]
        self._text = encode_prompts(model, prompts)
        joints = np.stack([state.joints for state in initial_states])
        history = self._compute_control_tracks(joints, [state.calibration for state in initial_states])
        history[FRAMES] = np.stack([state.frames for state in initial_states])
        self._context = _select_frames(history, self._get_frame_indices(0)[: -data.future])
        """The memory and history of the current chunk."""
        self._pending = _select_frames(history, slice(0))
        """The frames of the current chunk whose joints are known so far."""
        self._chunk_index = 0

    @property
    def history(self) -> Tracks:
        """The tracks of the current chunk's history frames."""
        tracks = self._context | self._compute_history_controls(self._list_control_inputs(self._context))
        return _select_frames(tracks, slice(self.model.data.memory, None))

    def fork(self) -> Rollout:
        """Return an independent copy. A shallow one suffices, since the stored arrays are never modified in place."""
        return copy.copy(self)

    def extend(
        self, joints: np.ndarray, calibrations: Sequence[Calibration | None] = (), truth: np.ndarray | None = None
    ) -> Tracks:
        """Generate the next n frames, for any n, and return them with the control tracks of those frames.

        An incomplete chunk is padded with its last joint values, and is generated again when more arrive. The frames
        after a complete chunk therefore do not depend on how its joints were divided among calls.

        Args:
            joints: (B, n, J) absolute values in radians and metres.
            calibrations: Each rollout's cameras in these frames. Defaults to those of the last initial frame.
            truth: (B, n, H, W, 3) uint8 frames that condition later chunks instead of the predictions (teacher
                forcing).
        """
        data = self.model.data
        for trajectory in joints:
            check_joints(self.model, trajectory, max(1, len(trajectory)))
        batch_size, frame_count = joints.shape[:2]
        tracks = self._compute_control_tracks(joints, calibrations or self._get_initial_calibrations())
        tracks[FRAMES] = np.zeros((batch_size, frame_count, *data.size, 3), np.uint8) if truth is None else truth
        outputs: list[Tracks] = []
        offset = 0
        while offset < frame_count:
            previous_count = self._pending[_JOINTS].shape[1]
            new_count = min(data.future - previous_count, frame_count - offset)
            pending_count = previous_count + new_count
            new_tracks = _select_frames(tracks, slice(offset, offset + new_count))
            self._pending = _concatenate_tracks(self._pending, new_tracks)
            padded_indices = np.minimum(np.arange(data.future), pending_count - 1)
            predicted = self._generate_chunk(_select_frames(self._pending, padded_indices))
            outputs.append(_select_frames(predicted, slice(previous_count, pending_count)))
            offset += new_count
            if pending_count == data.future:
                self._advance_context(self._pending | predicted if truth is None else self._pending)
        control_tracks = {name: track for name, track in tracks.items() if name not in _CAMERA_TRACKS}
        return control_tracks | {name: np.concatenate([output[name] for output in outputs], 1) for name in outputs[0]}

    def _get_initial_calibrations(self) -> list[Calibration | None]:
        last_frame = slice(-1, None)
        return [state.calibration.rows(last_frame) if state.calibration else None for state in self._initial_states]

    def _compute_control_tracks(self, joints: np.ndarray, calibrations: Sequence[Calibration | None]) -> Tracks:
        """Return the joints, the camera, and the controls that do not read the history."""

        def compute_track(name: str, index: int) -> np.ndarray:
            camera = self._resolve_camera(name, index, calibrations[index])
            return self.model.controls.parts[name].compute_track(joints[index], camera)

        tracks = {_JOINTS: joints}
        for name, part in self.model.controls.parts.items():
            if part.calibrated:
                cameras = [self._resolve_camera(name, index, camera) for index, camera in enumerate(calibrations)]
                tracks |= _stack_cameras(cameras, joints.shape[1])
            if not part.reads_history:
                tracks[name] = np.stack(list(parallel_map(partial(compute_track, name), range(len(joints)))))
        return tracks

    def _resolve_camera(self, name: str, index: int, recorded: Calibration | None) -> Calibration | None:
        """Return the camera of the control part ``name`` in the rollout ``index``."""
        if name in self._inferred_cameras:
            return self._inferred_cameras[name][index]
        state = self._initial_states[index]
        return self.model.controls.parts[name].resolve_camera(state.frames, state.joints, recorded)

    def _list_control_inputs(self, tracks: Tracks) -> list[dict[str, ControlInputs]]:
        """Return each rollout's inputs for each control part, from ``tracks`` that start with the context frames."""
        clip_inputs = []
        for index, (joints, context_frames) in enumerate(zip(tracks[_JOINTS], self._context[FRAMES])):
            matrices = [tracks[name][index] for name in _CAMERA_TRACKS if name in tracks]
            recorded = Calibration(*matrices) if matrices else None
            cameras = {name: self._resolve_camera(name, index, recorded) for name in self.model.controls.parts}
            clip_inputs.append(
                {name: ControlInputs(joints, camera, context_frames) for name, camera in cameras.items()}
            )
        return clip_inputs

    def _compute_history_controls(self, clip_inputs: Sequence[dict[str, ControlInputs]]) -> Tracks:
        """Return the tracks of the controls that read the history."""
        return {
            name: np.stack([part.compute_track(*inputs[name]) for inputs in clip_inputs])
            for name, part in self.model.controls.parts.items()
            if part.reads_history
        }

    def _generate_chunk(self, chunk: Tracks) -> Tracks:
        """Return the frames (B, future, H, W, 3) for ``chunk``, and the controls that read the history."""
        model = self.model
        tracks = _concatenate_tracks(self._context, chunk) | {FRAMES: self._context[FRAMES]}
        seeds = [state.seed for state in self._initial_states]
        clip_inputs = self._list_control_inputs(tracks)
        history_controls = self._compute_history_controls(clip_inputs)
        tracks |= history_controls
        batch = encode_clips(model, tracks, self._text, seeds)
        head = build_head_batch(model.controls, clip_inputs, device=model.device) if model.head else None
        # The first chunk has the noise of the evaluation clip whose id is the seed.
        noise_ids = [(seed, self._chunk_index) if self._chunk_index else seed for seed in seeds]
        frames = model.generate_frames(batch.latents, batch.context_frames, batch.controls, batch.text, noise_ids, head)
        return _select_frames(history_controls, slice(-model.data.future, None)) | {FRAMES: frames.cpu().numpy()}

    def _get_frame_indices(self, chunk_index: int) -> np.ndarray:
        """Return the frame indices, in ascending order, of the training clip that corresponds to this chunk."""
        data = self.model.data
        return get_clip_frame_indices(np.array([chunk_index * data.future]), data)[0]

    def _advance_context(self, chunk: Tracks) -> None:
        """Select the next chunk's memory and history from the current context and the completed ``chunk``."""
        next_context_indices = self._get_frame_indices(self._chunk_index + 1)[: -self.model.data.future]
        positions = np.searchsorted(self._get_frame_indices(self._chunk_index), next_context_indices)
        self._context = _select_frames(_concatenate_tracks(self._context, chunk), positions)
        self._pending = _select_frames(self._pending, slice(0))
        self._chunk_index += 1
