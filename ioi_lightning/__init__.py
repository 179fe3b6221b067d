"""Compare ways to condition a robot world model on actions.

Shapes in this package: B clips, T video frames, F latent frames, N tokens per latent frame, D model width,
C latent channels, H and W pixels, h and w latent cells, J joints, V views. Lengths are metres and angles radians.
A transform named ``a_from_b`` takes coordinates in frame b to frame a.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ioi_lightning.conditioner import Conditioner, Controls, Spec, Stream
    from ioi_lightning.controls.base import VectorControl, VideoControl
    from ioi_lightning.env.gym import SimEnv, WorldModelEnv
    from ioi_lightning.errors import InputError
    from ioi_lightning.models.world_model import WorldModel
    from ioi_lightning.robot.robot import Robot

__version__ = "0.3.0"
__all__ = [
    "Conditioner",
    "Controls",
    "InputError",
    "Robot",
    "SimEnv",
    "Spec",
    "Stream",
    "VectorControl",
    "VideoControl",
    "WorldModel",
    "WorldModelEnv",
]

_HOMES = {
    "InputError": "errors",
    "Robot": "robot.robot",
    "SimEnv": "env.gym",
    "VectorControl": "controls.base",
    "VideoControl": "controls.base",
    "WorldModel": "models.world_model",
    "WorldModelEnv": "env.gym",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'conditioner')}"), name)
