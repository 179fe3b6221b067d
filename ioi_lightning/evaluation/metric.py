"""The metric plug-in interface. A metric is one file, whose name is the name of its column. It defines:

- ``BETTER``: "higher" or "lower".
- ``build(setup)``: returns the ``Metric`` function, which scores one clip's ``Pair``.
- ``NEEDS``, optional: its ``Needs``.
- ``ALSO``, optional: the description of each additional column, by name.
- ``DIGITS``, optional: the number of decimal places to show, for all columns or by name.

The first paragraph of its docstring describes the column in reports.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ioi_lightning.errors import InputError, make_unknown_name_error
from ioi_lightning.evaluation.columns import MetricColumn
from ioi_lightning.plugins.identity import compute_identity
from ioi_lightning.plugins.loader import is_plugin
from ioi_lightning.plugins.registry import METRICS
from ioi_lightning.storage import cache

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from ioi_lightning.controls.rig import Rig
    from ioi_lightning.render.camera import Calibration

_RESERVED_COLUMNS = ("arm", "seed", "clips", "status", "study", "run", "precision", "loss")


class Needs(NamedTuple):
    """The requirements of a metric. A run that does not meet them is rejected before training."""

    frames: int = 1
    """The minimum number of predicted frames per clip."""
    side: int = 1
    """The minimum height and width, in pixels."""
    whole_clip: bool = False
    """The metric has no per-frame values, so a long video cannot be scored in chunks."""
    several_clips: bool = False
    """The metric returns features for a distance between two sets of clips."""
    episode: bool = False
    """The metric reads the joints, the rig or the masks, which a plain video file lacks."""
    camera: bool = False
    """The metric reads the recording's calibration."""
    other_controls: bool = False
    """The metric reads ``Pair.with_other_controls``."""
    optional_camera: bool = False
    """The metric reads the calibration and the rig if the data is calibrated, and also runs without them."""


class Pair(NamedTuple):
    """The ground truth and the prediction of one clip. Frames are float32 in [0, 1], and T counts future frames."""

    truth: Tensor
    """(T, H, W, 3) recorded frames."""
    prediction: Tensor
    """(T, H, W, 3) predicted frames."""
    with_other_controls: Tensor | None = None
    """(T, H, W, 3) frames predicted with another clip's actions and this clip's camera."""
    labels: Tensor | None = None
    """(T, H, W) segmentation labels of simulated data: 1 for the robot, and 2 or more for objects."""
    moved: Tensor | None = None
    """(256,) bool, true at the labels of the objects that move."""
    joints: np.ndarray | None = None
    """(T, J) joint positions, in radians and metres."""
    camera: Calibration | None = None
    """The recording's true calibration, if it has one."""
    rig: Rig | None = None
    """The robot, with its kinematics and meshes."""
    history: Tensor | None = None
    """(history, H, W, 3) context frames, which precede ``truth``."""
    history_joints: np.ndarray | None = None
    """(1, J) joint positions in the last context frame."""
    history_camera: Calibration | None = None
    """The true calibration of the last context frame."""
    history_labels: Tensor | None = None
    """(1, H, W) segmentation labels of the last context frame."""


@dataclass(frozen=True)
class Setup:
    """The options that are passed to a metric's ``build``."""

    device: str = "cpu"
    """The device of the tensors in each ``Pair``."""
    i3d_weights: str | None = None
    """The path of the I3D TorchScript file, or None to download it."""
    cache_true_features: bool = False
    """Whether to cache network features of the true frames on disk, for reuse by other runs."""
    pixel_count: int = 0
    """The total number of pixels in the true frames to be scored."""

    def get_true_features(
        self, name: str, frames: Tensor, extract_features: Callable[[Tensor], list[Tensor]]
    ) -> list[Tensor]:
        """Return ``extract_features(frames)``, from the disk cache if ``cache_true_features`` is set.

        The cache key covers ``name``, the frames, and the identity of the file that defines ``extract_features``.
        """
        if not self.cache_true_features:
            return extract_features(frames)
        from safetensors.torch import load_file, save_file

        def save_features(directory: Path) -> None:
            layers = {str(index): layer.contiguous() for index, layer in enumerate(extract_features(frames))}
            save_file(layers, directory / "layers")

        frames_hash = hashlib.sha256(frames.cpu().numpy().tobytes()).hexdigest()
        identity = compute_identity(Path(extract_features.__code__.co_filename))
        key = cache.compute_digest(name, identity, frames.device.type, frames.shape, frames_hash)
        layers = load_file(cache.get_or_build("features", key, save_features) / "layers", str(frames.device))
        return [layers[str(index)] for index in range(len(layers))]


Metric = Callable[[Pair], Any]
"""Scores one clip. Returns a number, one number per frame, or None if the metric does not apply. NaN or infinity marks
the metric as failed for the run. A metric with several columns returns a dictionary of such values.

Feature vectors under ``<name>/truth`` and ``<name>/prediction`` define a Fréchet distance, and
``distances.pack_distance_features`` adds a kernel distance."""


def resolve_metric_name(name: str) -> str:
    """Return the metric that provides ``name``, which is a metric, a file path, or a bundled metric's column."""
    if is_plugin(name) or name in METRICS.list_names():
        return name
    metrics_by_column = {column: metric for metric in METRICS.list_names() for column in MetricPlugin(metric).columns}
    if name not in metrics_by_column:
        raise make_unknown_name_error("metric", name, [*metrics_by_column, "FILE.py"])
    return metrics_by_column[name]


class MetricPlugin:
    """The declarations of a metric, given by its bundled name or its file path. No network is loaded."""

    def __init__(self, name: str) -> None:
        name = resolve_metric_name(name)
        self.file = METRICS.find_file(name)
        self.name = self.file.stem
        module = METRICS.load_module(name)
        if getattr(module, "BETTER", None) not in ("higher", "lower") or not hasattr(module, "build"):
            raise InputError(f'{self.file} must define build(setup), and BETTER = "higher" or "lower". Add them.')
        if is_plugin(name) and self.name in (*METRICS.list_names(), *_RESERVED_COLUMNS):
            raise InputError(f"{self.file}: a column is already called '{self.name}'. Rename the file.")
        self.build: Callable[[Setup], Metric] = module.build
        self.needs: Needs = getattr(module, "NEEDS", Needs())
        first_paragraph = (module.__doc__ or "").partition("\n\n")[0]
        descriptions = {self.name: " ".join(first_paragraph.split())} | getattr(module, "ALSO", {})
        digits = getattr(module, "DIGITS", None)
        if not isinstance(digits, Mapping):
            digits = dict.fromkeys(descriptions, digits)
        self.columns = {
            column: MetricColumn(better=module.BETTER, digits=digits.get(column), meaning=description)
            for column, description in descriptions.items()
        }

    @property
    def identity(self) -> tuple[str, str]:
        """The metric's name and the digest of its code, for use in run ids."""
        return self.name, compute_identity(self.file)

    def check_clip_shape(self, frame_count: int, frame_size: tuple[int, int]) -> None:
        """Raise ``InputError`` if clips with this many predicted frames of ``frame_size`` (H, W) are too small."""
        if frame_count < self.needs.frames:
            requirement = f"{self.needs.frames} predicted frames, not {frame_count}"
        elif min(frame_size) < self.needs.side:
            requirement = f"{self.needs.side} pixels per side, not {min(frame_size)}"
        else:
            return
        raise InputError(f"The metric {self.name} needs at least {requirement}. Use larger clips, or omit the metric.")

    def map_to_columns(self, output: Any) -> Mapping[str, Any]:
        """Return the metric's ``output`` for one clip by column, without the values that are None."""
        values = output if isinstance(output, Mapping) else {self.name: output}
        for key in values:
            if key.partition("/")[0] not in self.columns:
                raise InputError(f"{self.file} returned the undeclared column '{key}'. List it in ALSO.")
        return {key: value for key, value in values.items() if value is not None}


def load_metric_plugins(names: Iterable[str]) -> list[MetricPlugin]:
    """Return one plug-in for each distinct metric in ``names``. Raises ``InputError`` if two share a column name."""
    plugins = [MetricPlugin(name) for name in dict.fromkeys(map(resolve_metric_name, names))]
    columns = [column for plugin in plugins for column in plugin.columns]
    for column in columns:
        if columns.count(column) > 1:
            raise InputError(f"Two metrics define the column '{column}'. Rename one.")
    return plugins
