"""The base classes of controls, which map joints, and optionally a camera, to conditioning vectors or videos."""

import inspect
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ioi_lightning.config.settings import DataSettings
from ioi_lightning.controls.episode import Episode
from ioi_lightning.controls.rig import Arrays, Rig, compute_arrays_digest
from ioi_lightning.errors import InputError
from ioi_lightning.plugins.identity import compute_identity
from ioi_lightning.render.camera import Calibration
from ioi_lightning.render.renderer import Renderer
from ioi_lightning.storage import revisions

_MIN_STD = 0.01
"""Bounds the standardized value of a column that is constant in training but varies in a test clip."""


class ControlInputs(NamedTuple):
    """The arguments of ``Control.compute_track`` for one clip."""

    joints: np.ndarray
    """(T, J) in radians and metres."""
    camera: Calibration | None
    history: np.ndarray
    """(K, H, W, 3) uint8 context frames, which belong to the first K rows: memory, then history."""


class Control:
    """A conditioning signal. Subclass ``VectorControl`` or ``VideoControl``, and implement ``__call__``.

    Training and rollouts call it on different ranges of frames, so frame k of its output must depend only on frame k of
    the joints and of the camera, unless it sets ``reads_history``.

    Args:
        rig: The robot, its workspace and the fitted arrays.
        data: The run's data settings.
    """

    name: ClassVar[str]
    """The key in ``Controls`` and in stored models. Defaults to the class name in snake case."""
    modality: ClassVar[str]
    """Either "vectors" or "videos"."""
    calibrated: ClassVar[bool] = False
    """Whether ``__call__`` receives the recording camera's calibration."""
    infers_camera: ClassVar[bool] = False
    """Whether ``__call__`` receives the result of ``infer_camera``, which runs once per clip or rollout."""
    fits_camera: ClassVar[bool] = False
    """Whether ``fit`` estimates a camera from the video, with the algorithm of ``ioi calibrate``."""
    reads_history: ClassVar[bool] = False
    """Whether ``__call__`` receives a third argument: the context frames (K, H, W, 3) uint8 of the first K rows of
    ``joints``. Frame k of the output may then depend on those, and on all rows up to k."""
    render_settings: ClassVar[tuple[str, ...]] = ()
    """The keys of ``data.render`` that the control reads. A run resets the others to their defaults."""

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()

    def __init__(self, rig: Rig, data: DataSettings) -> None:
        self.rig = rig
        self.data = data

    def __call__(self, joints: np.ndarray, camera: Any, *history: Any, **_: Any) -> np.ndarray:
        """Compute the control for T frames.

        Args:
            joints: (T, J) absolute values in radians and metres.
            camera: A ``Calibration`` if ``calibrated`` or ``infers_camera`` is set, and otherwise None.
            history: The context frames, if ``reads_history`` is set.
        """
        raise NotImplementedError

    def fit(self, examples: Sequence[Episode]) -> Arrays:
        """Return arrays fitted to the training episodes. They are stored with the model, as ``self.fitted``."""
        return {}

    def infer_camera(self, frames: np.ndarray, joints: np.ndarray) -> Calibration:
        """Estimate the camera from the history's ``frames`` (T, H, W, 3) and ``joints`` (T, J)."""
        raise NotImplementedError

    def get_parts(self) -> dict[str, Control]:
        """Return the controls that each compute one track, by name. Override it to output several videos."""
        return {self.name: self}

    @property
    def fitted(self) -> Arrays:
        """The arrays that ``fit`` returned."""
        return self.rig.fitted[self.name]

    def get_cache_dependencies(self) -> object:
        """Return the values, besides the code, the robot and the episode, that belong in the output's cache key."""
        render = self.data.render.to_dict()
        settings = [render[key] for key in self.render_settings]
        return [settings, self.rig.workspace.tolist(), compute_arrays_digest(self.rig.fitted.get(self.name, {}))]

    @classmethod
    def compute_identity(cls) -> object:
        """Return a JSON-serializable value that changes with the control's behaviour, for run ids and cache keys."""
        viewpoint_revision = revisions.VIEWPOINT if cls.infers_camera or cls.fits_camera else None
        return [cls.name, compute_identity(Path(inspect.getfile(cls))), revisions.RENDERING, viewpoint_revision]

    def resolve_camera(
        self, frames: np.ndarray, joints: np.ndarray, recorded: Calibration | None
    ) -> Calibration | None:
        """Return the camera to pass to ``__call__``, from the history's frames and joints or the ``recorded`` one."""
        if self.infers_camera:
            return self.infer_camera(frames, joints)
        if self.calibrated and recorded is None:
            raise InputError(f"The control '{self.name}' needs the recording camera. Pass its calibration.")
        return recorded if self.calibrated else None

    def compute_track(
        self, joints: np.ndarray, camera: Calibration | None, history: np.ndarray | None = None
    ) -> np.ndarray:
        """Call the control, and return its validated output. Vectors are also standardized."""
        raise NotImplementedError

    def _compute_output(self, joints: np.ndarray, camera: Calibration | None, history: np.ndarray | None) -> np.ndarray:
        return np.asarray(self(joints, camera, history) if self.reads_history else self(joints, camera))


class VectorControl(Control):
    """A control that returns (T, width) numbers. Each column is standardized on the training episodes."""

    modality = "vectors"

    def _compute_values(self, joints: np.ndarray, camera: Calibration | None, history: np.ndarray | None) -> np.ndarray:
        values = self._compute_output(joints, camera, history)
        if values.ndim != 2 or len(values) != len(joints) or not np.isfinite(values).all():
            raise InputError(
                f"The control '{self.name}' returned shape {values.shape} for {len(joints)} frames of joints. It must "
                "return finite numbers of shape (frames, width)."
            )
        return values

    @property
    def width(self) -> int:
        """The number of values per frame, measured on the rest configuration with a placeholder camera."""
        embodiment = self.rig.embodiment
        rest = embodiment.robot.rest_configuration[embodiment.robot.get_joint_indices(embodiment.joint_names)]
        camera_from_world = np.eye(4)
        camera_from_world[2, 3] = 10  # The whole robot is in front of the camera, so projections are finite.
        repeats = (1, max(1, len(self.data.cameras)), 1, 1)
        camera = Calibration(np.tile(np.eye(3), repeats), np.tile(camera_from_world, repeats))
        history = np.zeros((1, *self.data.size, 3), np.uint8)
        return self._compute_values(rest[None], camera, history).shape[1]

    def compute_statistics(self, examples: Sequence[Episode]) -> Arrays:
        """Return the ``mean`` and ``std`` (width,) of the output over all frames of ``examples``."""
        history = slice(self.data.history)
        outputs = []
        for episode in examples:
            camera = self.resolve_camera(episode.frames[history], episode.joints[history], episode.camera)
            outputs.append(self._compute_values(episode.joints, camera, episode.frames[history]))
        values = np.concatenate(outputs)
        return {"mean": values.mean(0), "std": np.maximum(values.std(0), _MIN_STD)}

    def compute_track(
        self, joints: np.ndarray, camera: Calibration | None, history: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the standardized output (T, width) float32."""
        values = self._compute_values(joints, camera, history)
        return ((values - self.fitted["mean"]) / self.fitted["std"]).astype(np.float32)


class VideoControl(Control):
    """A control that returns a video (T, H, W, 3) uint8 at ``data.size``, which the backbone's autoencoder encodes."""

    modality = "videos"
    render_settings: ClassVar[tuple[str, ...]] = ("backend",)
    is_prediction: ClassVar[bool] = False
    """Whether the output is itself a prediction of the video. A pixel head then starts from it."""
    head_image_count: ClassVar[int] = 2
    """The number of images per frame that ``compute_head_images`` returns."""
    head_mask_count: ClassVar[int] = 0
    """How many of those, at the end, hold three masks each instead of colours."""

    @property
    def renderer(self) -> Renderer:
        """A renderer with the backend ``data.render.backend``."""
        return Renderer(self.data.render.backend)

    def compute_track(
        self, joints: np.ndarray, camera: Calibration | None, history: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the output, after checking its shape and dtype."""
        video = self._compute_output(joints, camera, history)
        shape = (len(joints), *self.data.size, 3)
        if video.dtype != np.uint8 or video.shape != shape:
            raise InputError(
                f"The control '{self.name}' returned {video.dtype} {video.shape}. It must return uint8 {shape}."
            )
        return video

    def compute_head_images(self, inputs: ControlInputs, frame_indices: np.ndarray) -> np.ndarray:
        """Return a pixel head's inputs (N, ``head_image_count``, H, W, 3) uint8, for the rows ``frame_indices`` (N,).

        The first image is the control's output in that frame. By default, the second is its output in the last context
        frame. Override this method to give the head more, such as masks.
        """
        rows = np.concatenate([[len(inputs.history) - 1], frame_indices])
        if self.reads_history:
            video = self.compute_track(*inputs)[rows]
        else:
            video = self.compute_track(inputs.joints[rows], inputs.camera.rows(rows) if inputs.camera else None)
        return np.stack(np.broadcast_arrays(video[1:], video[0]), 1)
