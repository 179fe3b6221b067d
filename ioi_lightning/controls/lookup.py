"""Resolves a control's name, file or class to its class."""

from collections.abc import Sequence
from pathlib import Path

from ioi_lightning.controls.base import Control, VectorControl, VideoControl
from ioi_lightning.errors import InputError
from ioi_lightning.plugins.loader import is_plugin
from ioi_lightning.plugins.registry import CONTROLS

ControlName = str | type[Control]


def find_control(
    name: ControlName, directory: Path = Path(), extra_controls: Sequence[type[Control]] = ()
) -> type[Control]:
    """Return the control class that ``name`` refers to.

    Args:
        name: The name of a built-in control, the path of a plug-in file, or a class.
        directory: The base of a relative plug-in path.
        extra_controls: Classes that can be referred to by name, in addition to the built-in ones.
    """
    extra_by_name = {control.name: control for control in extra_controls}
    if not isinstance(name, str):
        control_type = name
    elif name in extra_by_name:
        control_type = extra_by_name[name]
    else:
        control_type = CONTROLS.load_class(str(directory / name) if is_plugin(name) else name, Control, extra_by_name)
    if not (isinstance(control_type, type) and issubclass(control_type, VectorControl | VideoControl)):
        raise InputError(f"The control {name} must be a subclass of VectorControl or of VideoControl.")
    return control_type
