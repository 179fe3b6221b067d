"""Resolve a conditioning scheme from a name, a path or a class, and validate its options and controls."""

import ast
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import create_model

from ioi_lightning.conditioner import Conditioner, Spec
from ioi_lightning.config.base import StrictModel
from ioi_lightning.config.settings import DataSettings, ModelSettings, Names
from ioi_lightning.controls.base import Control
from ioi_lightning.controls.control_set import ControlSet
from ioi_lightning.controls.lookup import find_control
from ioi_lightning.controls.rig import Rig
from ioi_lightning.errors import InputError
from ioi_lightning.head import HeadSpec, PixelHead
from ioi_lightning.kernels.linear import use_onednn_linear
from ioi_lightning.models.unet_head import UNetHead
from ioi_lightning.plugins.identity import compute_identity
from ioi_lightning.plugins.imports import find_local_files
from ioi_lightning.plugins.loader import is_plugin
from ioi_lightning.plugins.registry import SCHEMES

_RESERVED_CONTROL_NAMES = ("vectors", "videos", "frames", "truth", "prediction", *dir(dict), "map")


def load_scheme_class(name: str) -> type[Conditioner]:
    """Return the only subclass of ``Conditioner`` in the bundled scheme or file ``name``."""
    return SCHEMES.load_class(name, Conditioner)


def list_option_names(name: str) -> list[str]:
    """Return the ``conditioner.*`` keys that the bundled scheme or file ``name`` accepts."""
    return list(_get_options_model(load_scheme_class(name)).model_fields)


class Scheme:
    """A conditioner class with its validated options and its control classes. Call it to build the conditioner.

    Args:
        scheme: A bundled name, a file path, or a class.
        options: Arguments of the class's constructor, and ``controls`` if the class sets ``reads``.
        user_controls: Custom controls to which the option ``controls`` may refer by name.
    """

    def __init__(
        self,
        scheme: str | type[Conditioner],
        options: Mapping[str, Any] | None = None,
        user_controls: Sequence[type[Control]] = (),
    ) -> None:
        self.conditioner_class = load_scheme_class(scheme) if isinstance(scheme, str) else scheme
        self.bundled_name = scheme if isinstance(scheme, str) and not is_plugin(scheme) else None
        arm_name = Path(scheme).stem if isinstance(scheme, str) else scheme.__name__
        self._location = f"arm '{arm_name}'"
        options_model = _get_options_model(self.conditioner_class)
        self.options = options_model.parse(options or {}, self._location, "conditioner.")
        self._constructor_arguments = dict(self.options)
        selected_names = self._constructor_arguments.pop("controls") if self.conditioner_class.reads else ()
        required_names = self.conditioner_class.requires
        if isinstance(required_names, str):
            raise InputError(f'{self._location}: requires must be a tuple. Write ("{required_names}",).')
        if selected_names:
            self.controls = [find_control(name, extra_controls=user_controls) for name in selected_names]
        else:
            self.controls = [find_control(name, self._get_search_directory(name)) for name in required_names]
        self._validate_controls()

    def __call__(self, spec: Spec) -> Conditioner:
        """Build the conditioner for a result of ``complete_spec``."""
        conditioner = self.conditioner_class(spec, **self._constructor_arguments)
        use_onednn_linear(conditioner)
        return conditioner

    def get_head_class(self, settings: ModelSettings) -> type[PixelHead] | None:
        """Return the class of the model's pixel head: the scheme's own, the default one, or None."""
        own_class = self.conditioner_class.pixel_head
        if settings.head is False or not (own_class or settings.head or settings.head_only):
            return None
        return own_class or UNetHead

    def build_controls(self, rig: Rig, data: DataSettings, settings: ModelSettings) -> ControlSet:
        """Instantiate the controls, for the conditioner and for any pixel head."""
        return ControlSet(self.controls, rig, data, settings.head_frames if self.get_head_class(settings) else 0)

    def build_modules(
        self, backbone_spec: Spec, controls: ControlSet, settings: ModelSettings
    ) -> tuple[Conditioner, PixelHead | None]:
        """Build the conditioner and any head. The conditioner's initial weights are the same with and without it."""
        spec = self.complete_spec(backbone_spec, controls)
        conditioner = Conditioner(spec) if settings.head_only else self(spec)
        head_class = self.get_head_class(settings)
        if head_class is None:
            return conditioner, None
        image_count = 0
        prediction_index = None
        mask_indices: list[int] = []
        for part in controls.video_parts.values():
            if part.is_prediction and prediction_index is None:
                prediction_index = image_count
            image_count += part.head_image_count
            mask_indices += range(image_count - part.head_mask_count, image_count)
        head_spec = HeadSpec(controls.data.size, image_count, 2 * spec.vectors, prediction_index, tuple(mask_indices))
        return conditioner, head_class(head_spec, settings.head_size)

    @property
    def stored_options(self) -> dict[str, Any]:
        """The options as JSON values. Controls appear by name, because a stored model must not refer to code."""
        options = self.options.to_dict()
        if self.conditioner_class.reads and options["controls"]:
            options["controls"] = [control.name for control in self.controls]
        return options

    @property
    def identity(self) -> object:
        """The scheme's part of a run id: the identities of its code and its controls, and its non-default options."""
        options = self.options.model_dump(mode="json", exclude_defaults=True)
        if self.conditioner_class.reads:
            options.pop("controls", None)
        return [compute_identity(self._source_path), options, [control.compute_identity() for control in self.controls]]

    @property
    def copies_blocks(self) -> bool:
        """Whether the scheme's file, or a local file that it imports, refers to ``Spec.copy_block``."""
        return any(_refers_to_copy_block(path.read_bytes()) for path in find_local_files(self._source_path))

    def complete_spec(self, spec: Spec, controls: ControlSet) -> Spec:
        """Return the backbone's ``spec`` with the rig and the sizes of ``controls`` filled in."""
        total_widths = {"vectors": 0, "videos": 0}
        for name, width in controls.widths.items():
            total_widths[controls.controls[name].modality] += width
        return replace(
            spec,
            joints=len(controls.rig.embodiment.joint_names),
            views=len(controls.data.render.views),
            vectors=total_widths["vectors"],
            videos=total_widths["videos"],
            rig=controls.rig,
        )

    @property
    def _source_path(self) -> Path:
        return Path(inspect.getfile(self.conditioner_class))

    def _get_search_directory(self, control_name: object) -> Path:
        # Only a path needs the source file, which a class that was defined in a console does not have.
        if isinstance(control_name, str) and is_plugin(control_name):
            return self._source_path.parent
        return Path()

    def _validate_controls(self) -> None:
        names = [control.name for control in self.controls]
        modality = self.conditioner_class.reads
        for control in self.controls:
            if names.count(control.name) > 1 or control.name in _RESERVED_CONTROL_NAMES:
                raise InputError(
                    f"{self._location}: the name '{control.name}' is reserved or duplicated. Rename or remove that "
                    "control."
                )
            if modality not in (None, control.modality):
                raise InputError(
                    f"{self._location} reads {modality}, but the control '{control.name}' gives {control.modality}. "
                    "Choose another control, or set conditioner.controls separately for each arm."
                )


@cache
def _refers_to_copy_block(source: bytes) -> bool:
    nodes = ast.walk(ast.parse(source))
    return any(isinstance(node, ast.Attribute) and node.attr == "copy_block" for node in nodes)


def _get_options_model(conditioner_class: Any) -> type[StrictModel]:
    """Return a pydantic model whose fields are the constructor's named parameters after ``spec``."""
    return _create_options_model(conditioner_class)  # mypy does not accept a module class as a Hashable cache key.


@cache
def _create_options_model(conditioner_class: Any) -> type[StrictModel]:
    fields: dict[str, Any] = {"controls": (Names, ())} if conditioner_class.reads else {}
    parameters = list(inspect.signature(conditioner_class, eval_str=True).parameters.values())
    for parameter in parameters[1:]:
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[parameter.name] = annotation, default
    return create_model("Options", __base__=StrictModel, **fields)
