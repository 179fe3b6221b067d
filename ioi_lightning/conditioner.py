"""The interface between the frozen backbone and a conditioning scheme."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from ioi_lightning.controls.episode import Episode as Episode

if TYPE_CHECKING:
    from ioi_lightning.controls.lookup import ControlName
    from ioi_lightning.controls.rig import Rig
    from ioi_lightning.head import PixelHead

MAX_SIZE = 2**16
Size = Annotated[int, Field(ge=1, le=MAX_SIZE)] | None
"""The type of the option ``size``, which a study adjusts to match the parameter counts of its arms."""


@dataclass(frozen=True)
class Spec:
    """The shapes of the backbone, the clips and the controls, from which a scheme builds its layers."""

    width: int
    """The token width D."""
    heads: int
    """The number of attention heads."""
    depth: int
    """The number of transformer blocks."""
    channels: int
    """The number of latent channels C."""
    patch: int
    """The patch size: a token covers ``patch`` x ``patch`` latent cells."""
    grid: tuple[int, int, int]
    """The number of latent frames F, and the rows and columns of tokens in each."""
    stride: int
    """The number of video frames per latent frame. The first latent frame encodes only the first video frame."""
    copy_block: Callable[[int], nn.Module]
    """Returns a trainable copy of the block at an index, without text attention. It maps ``Stream`` to ``Stream``."""
    joints: int = 0
    """The number of joints J."""
    views: int = 0
    """The number of orthographic views in the control ``triview``."""
    vectors: int = 0
    """The width of ``controls.vectors``."""
    videos: int = 0
    """The number of videos in ``controls.videos``."""
    rig: Rig | None = None
    """The robot's kinematics and meshes. Never None when passed to a scheme."""

    def by_latent_frame(self, per_frame: Tensor) -> Tensor:
        """Group ``per_frame`` (B, T, ...) by latent frame into (B, F, stride, ...), repeating the first frame."""
        padding = per_frame[:, :1].repeat_interleave(self.stride - 1, 1)
        return torch.cat([padding, per_frame], 1).unflatten(1, (-1, self.stride))


class Controls(dict[str, Tensor]):
    """A batch's controls for both history and future frames, accessible by name as items or attributes.

    Vector controls are (B, T, width), standardized on the training episodes, with row k for frame k. Video controls are
    latents (B, V, C, F, h, w). Memory frames come first, one per latent frame, and look like additional history.
    """

    def __getattr__(self, name: str) -> Tensor:
        if name not in self:
            available = ", ".join(self) or "none"
            raise AttributeError(f"The scheme does not require '{name}'. Available controls: {available}.")
        return self[name]

    @property
    def vectors(self) -> Tensor:
        """(B, T, ``spec.vectors``): all vector controls, concatenated."""
        return torch.cat([control for control in self.values() if control.ndim == 3], -1)

    @property
    def videos(self) -> Tensor:
        """(B, ``spec.videos``, C, F, h, w): the latents of all video controls, concatenated."""
        return torch.cat([control for control in self.values() if control.ndim == 6], 1)

    def map(self, function: Callable[[Tensor], Tensor]) -> Controls:
        """Return the result of applying ``function`` to each control."""
        return Controls({name: function(control) for name, control in self.items()})

    def _replace(self, **replacements: Tensor) -> Controls:
        return Controls(self | replacements)


class Stream(NamedTuple):
    """The input and output of each transformer block. Derive a modified one with ``stream._replace(tokens=...)``."""

    tokens: Tensor
    """(B, F, N, D) hidden states. A scheme may append tokens to each frame if it extends ``rope`` to match."""
    time: Tensor
    """(B, F, D) the embedding of each latent frame's flow time."""
    modulation: Tensor
    """(B, F, 6, D) shift, scale and gate for self-attention, then for the feed-forward layer."""
    rope: Tensor
    """(F, N, D / 2, 2) cosines and sines of the rotary position embedding."""
    context: Tensor
    """(B, L, D) text tokens."""
    context_counts: Tensor
    """(B, L) the number of identical rows of the padded prompt that each text token represents."""
    history: int
    """The number of leading latent frames that are clean and need no output."""
    side: Tensor | None = None
    """Any tensor that a scheme passes from one block to the next. The backbone does not read it."""
    given: Tensor | None = None
    """(B, T, H, W, 3) uint8 context frames: memory, then history. Never None when passed to a scheme."""


class Conditioner(nn.Module):
    """The base class of conditioning schemes, which inject actions into the frozen backbone.

    A subclass's constructor takes ``spec``, then typed options with defaults. Its modules must be stateless between
    calls: everything that depends on the clip belongs in the embedding that ``encode`` returns.
    """

    requires: ClassVar[tuple[ControlName, ...]] = ()
    """The controls to compute: bundled names, classes, or paths relative to the scheme's file."""
    reads: ClassVar[Literal["vectors", "videos"] | None] = None
    """Declares that the scheme reads only ``controls.vectors`` or only ``controls.videos``. The option
    ``conditioner.controls`` can then replace ``requires`` by other controls of that modality."""
    pixel_head: ClassVar[type[PixelHead] | None] = None
    """The class of a head that finishes the decoded frames. ``model.head`` adds the default one or removes this one."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.wrappers = nn.ModuleDict()

    def wrap(self, index: int, module: nn.Module) -> None:
        """Run ``module(block, stream, embedding) -> stream`` instead of block ``index``. It must call ``block``."""
        if not 0 <= index < self.spec.depth:
            raise IndexError(f"Block index {index} is out of range for a backbone of {self.spec.depth} blocks.")
        self.wrappers[str(index)] = module

    def study(self, episodes: Iterable[Episode]) -> None:
        """Fit buffers to the training ``episodes``. Called once before the first training step, with torch seeded."""

    def encode(self, controls: Controls) -> Any:
        """Return an embedding of ``controls``, of any type. Called once per batch, without noise or flow time."""
        return None

    def enter(self, stream: Stream, embedding: Any) -> Stream:
        """Return the input of the first block, given the backbone's ``stream`` and the result of ``encode``."""
        return stream


def patchify(latents: Tensor, patch: int) -> Tensor:
    """Rearrange ``latents`` (B, C, F, h, w) to (B, F, N, C * patch * patch), in the backbone's token order."""
    patches = latents.unflatten(4, (-1, patch)).unflatten(3, (-1, patch))  # B C F rows p columns p
    return patches.permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(2, 3)


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    """Return a zero-initialized linear layer, with which training starts from the unmodified backbone's output."""
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
