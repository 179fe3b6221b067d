"""Tracks: the per-frame sequences that a clip consists of, which are its video and the outputs of its controls."""

from collections.abc import Sequence

import numpy as np

from ioi_lightning.controls.base import Control, ControlInputs
from ioi_lightning.data.clip_index import ClipIndex
from ioi_lightning.data.clips import get_clip_frame_indices
from ioi_lightning.render.camera import Calibration
from ioi_lightning.storage import cache

FRAMES = "frames"
"""The track name of the recorded video. Other tracks have the names of the control parts."""

type ClipLocation = tuple[int, int]
"""An episode index and the clip's start frame."""


class Track:
    """Computes one track for the episodes of ``clip_index``: the output of ``control``, or by default the video."""

    def __init__(self, clip_index: ClipIndex, control: Control | None = None) -> None:
        self._clip_index = clip_index
        self._control = control
        self.depends_on_clip = bool(control and (control.infers_camera or control.reads_history))
        """Whether a frame's value depends on the clip that contains it."""
        self._inferred_cameras: dict[ClipLocation, Calibration | None] = {}
        self._control_key = None
        if control:
            calibration_error = clip_index.settings.render.calibration_error if control.calibrated else False
            self._control_key = cache.compute_digest(
                control.compute_identity(),
                control.get_cache_dependencies(),
                control.rig.robot_digest,
                calibration_error,
            )

    def get_cache_key(self, episode: int) -> object:
        """Return a JSON-serializable value that identifies the track's values in ``episode``."""
        digests = self._clip_index.source.digests[episode]
        if self._control is None:
            return [None, digests.content, None]
        return [self._control_key, digests.content, digests.calibration if self._control.calibrated else False]

    def compute_values(self, episode: int, frame_indices: np.ndarray, clip_start: int) -> np.ndarray:
        """Return the values (len(frame_indices), ...), for a clip whose history starts at ``clip_start``."""
        if self._control is None:
            return np.asarray(self._clip_index.store.read_frames(episode)[frame_indices])
        return self._control.compute_track(*self._read_inputs(episode, frame_indices, clip_start))

    def read_clip_inputs(self, clip: ClipLocation, donor: ClipLocation | None = None) -> ControlInputs:
        """Return the control's inputs for all frames of ``clip``, optionally with the joints of ``donor``.

        A control that reads the history keeps the clip's own joints in the context frames, which show them.
        """
        assert self._control is not None
        episode, clip_start = clip
        inputs = self._read_inputs(episode, self._get_frame_indices(clip_start), clip_start)
        if donor is None:
            return inputs
        donor_episode, donor_start = donor
        joints = self._clip_index.store.read_joints(donor_episode)[self._get_frame_indices(donor_start)]
        if self._control.reads_history:
            joints[: len(inputs.history)] = inputs.joints[: len(inputs.history)]
        return inputs._replace(joints=joints)

    def _read_inputs(self, episode: int, frame_indices: np.ndarray, clip_start: int) -> ControlInputs:
        assert self._control is not None
        store = self._clip_index.store
        history = slice(clip_start, clip_start + self._clip_index.settings.history)
        frames = store.read_frames(episode)
        joints = store.read_joints(episode)
        calibration = store.read_perturbed_calibration(episode) if self._control.calibrated else None
        recorded_camera = calibration.rows(frame_indices) if calibration else None
        camera = self._inferred_cameras.get((episode, clip_start))
        camera = camera or self._control.resolve_camera(frames[history], joints[history], recorded_camera)
        if self._control.infers_camera:
            self._inferred_cameras[episode, clip_start] = camera
        context_frames = np.asarray(frames[frame_indices[frame_indices < history.stop]])
        return ControlInputs(joints[frame_indices], camera, context_frames)

    def _get_frame_indices(self, clip_start: int) -> np.ndarray:
        return get_clip_frame_indices(np.array([clip_start]), self._clip_index.settings)[0]

    def can_use_donor_track(self, clip: ClipLocation, donor: ClipLocation) -> bool:
        """Return whether the control of ``clip`` with the joints of ``donor`` is known to be the donor's own."""
        assert self._control is not None
        if clip == donor or not (self._control.calibrated or self.depends_on_clip):
            return True
        if self.depends_on_clip:
            return False
        camera = self.read_clip_inputs(clip).camera
        donor_camera = self.read_clip_inputs(donor).camera
        assert camera is not None and donor_camera is not None
        return all(map(np.array_equal, camera, donor_camera, strict=True))

    def compute_swapped_clip(self, clip: ClipLocation, donor: ClipLocation) -> np.ndarray:
        """Return the control (memory + history + future, ...) of ``clip`` with the joints of ``donor``."""
        assert self._control is not None
        return self._control.compute_track(*self.read_clip_inputs(clip, donor))

    def compute_clip(self, episode: int, clip_start: int) -> np.ndarray:
        """Return the values (history + future, ...) of one clip, without its memory frames."""
        values = self.compute_values(episode, self._get_frame_indices(clip_start), clip_start)
        return values[self._clip_index.settings.memory :]

    def compute_clips(self, episode: int, clip_starts: Sequence[int]) -> np.ndarray:
        """Return the values (clips, memory + history + future, ...) for ascending ``clip_starts``.

        If the clips overlap and the control reads no history, each frame is computed once, and an inferred camera is
        that of the first clip.
        """
        settings = self._clip_index.settings
        if self._control and self._control.reads_history:
            return np.stack(
                [self.compute_values(episode, self._get_frame_indices(start), start) for start in clip_starts]
            )
        is_sparse = clip_starts[-1] - clip_starts[0] >= len(clip_starts) * settings.clip_length
        if is_sparse:
            return np.concatenate([self.compute_clips(episode, [clip_start]) for clip_start in clip_starts])
        frame_indices = get_clip_frame_indices(np.array(clip_starts), settings)
        unique_indices = np.unique(frame_indices)
        values = self.compute_values(episode, unique_indices, clip_starts[0])
        return values[np.searchsorted(unique_indices, frame_indices)]
