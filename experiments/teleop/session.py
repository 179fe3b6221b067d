"""One teleoperated episode in a world model, with the simulator in parallel if the model was trained on it."""

from typing import NamedTuple

import numpy as np

from experiments.teleop.controller import ControllerStep, EndEffectorController
from ioi_lightning.data.tracks import FRAMES
from ioi_lightning.env.backends import WorldModelBackend
from ioi_lightning.env.rollout import Rollout, Tracks


class SessionState(NamedTuple):
    """The current frame of a session."""

    frame_index: int
    joints: np.ndarray
    predicted_frame: np.ndarray
    true_frame: np.ndarray | None
    """The simulator's frame, or None for a model of recorded data."""
    controls: dict[str, np.ndarray]
    """The model's conditioning for this frame, by name: an image (H, W, 3) or a standardized vector."""
    limit_messages: list[str]


class _SpeculativeChunk(NamedTuple):
    """A chunk that was predicted on the assumption that ``command`` lasts until its end."""

    command: np.ndarray
    steps: list[ControllerStep]
    tracks: Tracks
    rollout: Rollout
    """The rollout after this chunk."""


class TeleopSession:
    """Advances an episode one frame at a time, although the model predicts whole chunks.

    Each chunk is predicted speculatively, and is predicted again only if the command changes before it ends.

    Attributes:
        state: The current frame.
    """

    def __init__(self, backend: WorldModelBackend, controller: EndEffectorController, scene_seed: int) -> None:
        self._model = backend.model
        self._controller = controller
        episodes = backend.start_episodes([scene_seed], {})
        (initial_state,) = episodes.initial_states
        self.instruction = initial_state.instruction
        self._rollout = episodes.rollout
        self._simulation = backend.simulator.start_episodes([scene_seed], {}) if backend.data.is_simulated else None
        self._chunk: _SpeculativeChunk | None = None
        self.state = SessionState(
            frame_index=0,
            joints=initial_state.joints[-1],
            predicted_frame=initial_state.frames[-1],
            true_frame=initial_state.frames[-1] if self._simulation else None,
            controls=self._get_controls(self._rollout.history, -1),
            limit_messages=[],
        )

    def step(self, command: np.ndarray) -> None:
        """Advance ``state`` by one frame. ``command`` has -1, 0 or 1 for each of ``COMMAND_AXES``."""
        chunk_length = self._model.data.future
        offset = self.state.frame_index % chunk_length
        chunk = self._chunk
        if chunk is None or not np.array_equal(chunk.command, command):
            chunk = self._predict_chunk(chunk.steps[:offset] if chunk else [], command)
        self._chunk = chunk
        if offset == chunk_length - 1:
            self._rollout = chunk.rollout
            self._chunk = None
        joints, limit_messages = chunk.steps[offset]
        self.state = SessionState(
            frame_index=self.state.frame_index + 1,
            joints=joints,
            predicted_frame=chunk.tracks[FRAMES][0, offset],
            true_frame=self._simulation.step(joints[None, None])[0, 0] if self._simulation else None,
            controls=self._get_controls(chunk.tracks, offset),
            limit_messages=limit_messages,
        )

    def _predict_chunk(self, executed_steps: list[ControllerStep], command: np.ndarray) -> _SpeculativeChunk:
        steps = list(executed_steps)
        joints = self.state.joints
        while len(steps) < self._model.data.future:
            steps.append(self._controller.step(joints, command))
            joints = steps[-1].joints
        rollout = self._rollout.fork()
        tracks = rollout.extend(np.array([[step.joints for step in steps]]))
        return _SpeculativeChunk(command, steps, tracks, rollout)

    def _get_controls(self, tracks: Tracks, frame_index: int) -> dict[str, np.ndarray]:
        return {name: tracks[name][0, frame_index] for name in self._model.controls.parts}
