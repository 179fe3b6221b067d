"""The robot context that a model stores: kinematics, meshes, and the arrays fitted to the training episodes."""

import io
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from ioi_lightning.errors import InputError
from ioi_lightning.render.camera import Calibration, build_orthographic_camera
from ioi_lightning.render.mesh import Mesh
from ioi_lightning.render.renderer import Renderer, RenderOutput
from ioi_lightning.robot.embodiment import Embodiment, compute_workspace
from ioi_lightning.robot.robot import Robot
from ioi_lightning.robot.urdf import Joint, RobotDescription
from ioi_lightning.storage import cache
from ioi_lightning.storage.exports import REPAIR_HINT
from ioi_lightning.storage.records import Record

Arrays = dict[str, np.ndarray]

_RECORD_FILE = "rig/rig.json"
_MESH_FILE = "rig/mesh.npz"
_FITTED_FILE = "rig/fitted.npz"
_VIEWPOINT_FILE = "rig/viewpoint.npz"
"""Only in format 1, which stored the arrays of the control ``inferred`` in a separate file."""


class _RigRecord(Record):
    REPAIR_HINT: ClassVar[str] = REPAIR_HINT

    links: list[str]
    joints: list[Joint]
    driven: list[str]
    held: dict[str, float]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rig:
    """A robot, its workspace and its controls' fitted arrays. A stored rig needs neither the URDF nor mesh files."""

    embodiment: Embodiment
    workspace: np.ndarray
    """(2, 3) minimum and maximum corner, in metres, of the box that all orthographic views show."""
    fitted: Mapping[str, Arrays] = field(default_factory=dict)
    """The result of each control's ``fit``, by control name."""
    notes: tuple[str, ...] = ()
    """Warnings that were emitted during fitting."""

    @classmethod
    def from_joints(cls, embodiment: Embodiment, joints: np.ndarray, workspace: np.ndarray | None = None) -> Rig:
        """Return an unfitted rig. ``workspace`` defaults to a box that contains the robot at all ``joints`` (T, J)."""
        return cls(embodiment, compute_workspace(embodiment, joints) if workspace is None else workspace)

    @property
    def mesh(self) -> Mesh:
        """The robot's visual mesh."""
        return self.embodiment.robot.mesh

    @cached_property
    def robot_digest(self) -> str:
        """A hash of the kinematics and the mesh."""
        record = self._to_record().replace(notes=())
        return cache.compute_digest(record.model_dump(), compute_arrays_digest(asdict(self.mesh)))

    def view(self, name: str, joints: np.ndarray, size: tuple[int, int], renderer: Renderer) -> np.ndarray:
        """Render the robot at ``joints`` (T, J) in the orthographic view ``name``, as (T, H, W, 3) uint8."""
        poses = self.embodiment.forward_kinematics(joints)
        camera = build_orthographic_camera(name, self.workspace, size)
        return renderer(self.mesh, poses, camera).rgb

    def perspective(
        self,
        joints: np.ndarray,
        camera: Calibration,
        size: tuple[int, int],
        renderer: Renderer,
        mesh: Mesh | None = None,
    ) -> RenderOutput:
        """Render the robot at ``joints`` (T, J) through each calibrated camera, and tile the results horizontally.

        Args:
            size: The height and width of the tiled frame.
            mesh: A mesh attached to the robot's links, to render instead of the robot's own.
        """
        poses = self.embodiment.forward_kinematics(joints)
        tiles = [renderer(mesh or self.mesh, poses, tile_camera) for tile_camera in camera.cameras(size)]
        return RenderOutput(*(np.concatenate(layer, 2) for layer in zip(*tiles)))

    def _to_record(self) -> _RigRecord:
        embodiment = self.embodiment
        return _RigRecord(
            links=embodiment.robot.link_names,
            joints=list(embodiment.robot.description.joints),
            driven=embodiment.joint_names,
            held=embodiment.held_joints,
            notes=self.notes,
        )

    def to_files(self) -> dict[str, bytes]:
        """Serialize the rig, and return each file's content by its path relative to the model directory."""
        fitted: Arrays = {}
        for control, arrays in self.fitted.items():
            fitted |= {f"{control}/{name}": value for name, value in arrays.items()}
        return {
            _RECORD_FILE: self._to_record().to_json().encode(),
            _MESH_FILE: _serialize_npz(asdict(self.mesh)),
            _FITTED_FILE: _serialize_npz({"workspace": self.workspace, **fitted}),
        }

    @classmethod
    def from_files(cls, read: Callable[[str], bytes | None], location: object) -> Rig:
        """Deserialize the result of ``to_files``.

        Args:
            read: Returns the content of a relative path, or None if the file is missing.
            location: The model's location, for error messages.
        """
        record = _RigRecord.from_bytes(read(_RECORD_FILE) or b"", f"{location}/{_RECORD_FILE}")
        robot = Robot(RobotDescription(dict.fromkeys(record.links, ()), tuple(record.joints)))
        robot.mesh = Mesh(**_deserialize_npz(read(_MESH_FILE), f"{location}/{_MESH_FILE}"))
        arrays = _deserialize_npz(read(_FITTED_FILE), f"{location}/{_FITTED_FILE}")
        workspace = arrays.pop("workspace")
        fitted: dict[str, Arrays] = {}
        if "joint_mean" in arrays:  # Format 1 has no control prefix.
            fitted["joints"] = {"mean": arrays.pop("joint_mean"), "std": arrays.pop("joint_std")}
        if viewpoint := read(_VIEWPOINT_FILE):
            fitted["inferred"] = _deserialize_npz(viewpoint, f"{location}/{_VIEWPOINT_FILE}")
        for key, value in arrays.items():
            control, _, name = key.partition("/")
            fitted.setdefault(control, {})[name] = value
        return cls(Embodiment(robot, record.driven, record.held), workspace, fitted, record.notes)


def compute_arrays_digest(arrays: Mapping[str, np.ndarray]) -> str:
    """Return a hash of the names and the raw bytes of ``arrays``."""
    return cache.compute_digest(
        {name: cache.digest_bytes(np.asarray(value).tobytes()) for name, value in arrays.items()}
    )


def _serialize_npz(arrays: Mapping[str, Any]) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def _deserialize_npz(content: bytes | None, location: str) -> Arrays:
    try:
        with np.load(io.BytesIO(content or b""), allow_pickle=False) as stored:
            return dict(stored)
    except ValueError, OSError, EOFError, zipfile.BadZipFile:
        raise InputError(f"{location} is missing or damaged. {REPAIR_HINT}") from None
