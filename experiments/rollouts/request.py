"""The validated options of ``ioi rollout``."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ioi_lightning.errors import InputError


@dataclass(frozen=True)
class RolloutRequest:
    """Selects the rollouts' initial states and actions. Each field is the flag of ``ioi rollout`` with that name."""

    episode: str | None = None
    episodes: int | None = None
    split: Literal["test", "validation", "train"] | None = None
    data: Sequence[str] = ()
    camera: str | None = None
    start: int = 0
    image: str | None = None
    state: Sequence[float] = ()
    instruction: str = ""
    actions: str | None = None
    mapping: str | None = None
    frames: int | None = None
    fps: float | None = None

    def __post_init__(self) -> None:
        if self.fps is not None and not 0.1 <= self.fps <= 1000:
            raise InputError(f"--fps is {self.fps}. It must be between 0.1 and 1000.")
        if self.image and not (self.state and self.actions):
            raise InputError("--image requires the joint values in --state, and an --actions file.")
        if self.image and (self.episode or self.episodes or self.data or self.start):
            raise InputError("--image cannot be combined with --episode, --episodes, --data or --start.")
        if self.state and not self.image:
            raise InputError("--state requires --image. An episode provides its own joint values.")
        if self.episode and self.episodes:
            raise InputError("--episode and --episodes are mutually exclusive. Pass one of them.")
        if self.mapping and not (self.actions or self.data):
            raise InputError("--mapping requires --actions or --data.")
        if self.camera and not self.data:
            raise InputError("--camera selects a camera of --data, so it requires --data.")
