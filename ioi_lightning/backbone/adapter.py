"""The base class of a family's transformer adapter, and its text input.

Conditioning is passed as arguments, because forward hooks would rerun on stale state under gradient checkpointing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ioi_lightning.backbone.block import Block
from ioi_lightning.conditioner import Conditioner, Spec, Stream

NOISE_TIMESTEP = 1000
_RECOMPILE_LIMIT = 256
"""A block needs one graph for training and one per evaluation batch size. Dynamo's default limit of 8 is too low."""
_COMPILED_TEXT_MULTIPLE = 32
"""Compiled blocks get text padded to a multiple of this, so that each prompt length does not trigger a recompile."""


class TextEmbedding(NamedTuple):
    """A batch of encoded prompts, in which one row represents all the identical padding rows of a prompt."""

    tokens: Tensor
    """(B, L, text width)."""
    counts: Tensor
    """(B, L) the number of rows that each token represents. Tokens with a count of 0 are masked."""

    def pad_to_multiple(self, multiple: int) -> TextEmbedding:
        """Pad L to a multiple of ``multiple`` with masked tokens. L = 1 is kept, since it needs no attention."""
        length = self.counts.shape[1]
        padding = -length % multiple
        if length == 1 or not padding:
            return self
        return TextEmbedding(F.pad(self.tokens, (0, 0, 0, padding)), F.pad(self.counts, (0, padding)))


class Backbone(nn.Module, ABC):
    """A diffusers transformer as a list of ``blocks``, each from ``Stream`` to ``Stream``."""

    block_class: ClassVar[type[nn.Module]] = Block
    """The class of ``blocks``, and of the copies that a conditioner makes of them."""
    lora_targets: ClassVar[str]
    """A regular expression for the names of the layers in ``blocks`` that get LoRA."""
    history_timestep: ClassVar[float] = 0
    """The timestep of the clean history frames."""
    blocks: nn.ModuleList

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.gradient_checkpointing = False
        self._text_multiple = 1

    def build_spec(self, latent_shape: tuple[int, int, int], stride: int) -> Spec:
        """Return the shapes that a conditioner is built for. The scheme adds the robot and the controls."""
        config = self.config
        frame_count, height, width = latent_shape
        patch_size = config.patch_size[1]
        blocks = [block for block in self.blocks if isinstance(block, Block)]
        return Spec(
            width=config.num_attention_heads * config.attention_head_dim,
            heads=config.num_attention_heads,
            depth=config.num_layers,
            channels=config.out_channels or config.in_channels,
            patch=patch_size,
            grid=(frame_count, height // patch_size, width // patch_size),
            stride=stride,
            copy_block=lambda index: blocks[index].copy_for_side_branch(),
        )

    @abstractmethod
    def forward(
        self,
        latents: Tensor,
        timesteps: Tensor,
        text: TextEmbedding,
        history_length: int,
        conditioner: Conditioner,
        embedding: Any,
        context_frames: Tensor | None = None,
    ) -> Tensor:
        """Return the model's output, noise - data, as (B, C, F - history_length, h, w).

        ``latents`` is (B, C, F, h, w). ``timesteps`` is (B, F), from 0 at data to 1000 at noise. For the other
        arguments, see ``predict_velocity``.
        """

    def predict_velocity(
        self,
        history: Tensor,
        future: Tensor,
        tau: Tensor,
        text: TextEmbedding,
        conditioner: Conditioner,
        embedding: Any,
        context_frames: Tensor | None,
    ) -> Tensor:
        """Return the velocity, data - noise, of ``future``.

        Args:
            history: (B, C, F_history, h, w) clean latents.
            future: (B, C, F_future, h, w) noisy latents.
            tau: (B,) flow times, from 0 at noise to 1 at data.
            text: The encoded prompts.
            conditioner: The scheme that wraps the blocks.
            embedding: The result of ``conditioner.encode``.
            context_frames: (B, T, H, W, 3) uint8 memory and history frames.
        """
        history_length = history.shape[2]
        latents = torch.cat([history, future], 2)
        timesteps = (NOISE_TIMESTEP * (1 - tau))[:, None].repeat(1, latents.shape[2])
        timesteps[:, :history_length] = self.history_timestep
        return -self(latents, timesteps, text, history_length, conditioner, embedding, context_frames)

    def unfreeze(self) -> None:
        """Unfreeze the parameters that pre-training updates."""
        self.requires_grad_(True)

    @abstractmethod
    def get_diffusers_state_dict(self) -> dict[str, Tensor]:
        """Return the weights under the names that they have in the diffusers model."""

    def run_blocks(self, stream: Stream, conditioner: Conditioner, embedding: Any) -> Stream:
        """Apply ``conditioner.enter`` and then every block, each through its wrapper if it has one."""
        stream = conditioner.enter(stream, embedding)
        for index, block in enumerate(self.blocks):
            layer: Callable[[Stream], Stream] = block
            if str(index) in conditioner.wrappers:
                layer = partial(_call_wrapper, conditioner.wrappers[str(index)], block, embedding)
            if self.gradient_checkpointing and torch.is_grad_enabled():
                stream = checkpoint(layer, stream, use_reentrant=False)
            else:
                stream = layer(stream)
        return stream

    def add_lora(self, rank: int) -> None:
        """Add LoRA to ``lora_targets``, in float32, with alpha equal to the rank."""
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=self.lora_targets), self.blocks)
        for parameter in self.blocks.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()

    def compile_blocks(self, conditioner: Conditioner) -> None:
        """Compile each block and each copy in ``conditioner``. Equivalent blocks share a graph within a process."""
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _RECOMPILE_LIMIT)
        self._text_multiple = _COMPILED_TEXT_MULTIPLE
        for module in [*self.modules(), *conditioner.modules()]:
            if isinstance(module, self.block_class):
                module.compile(dynamic=False)

    def shard(self, conditioner: Conditioner, mesh: Any) -> None:
        """Shard the backbone and ``conditioner`` over ``mesh`` with FSDP2, block by block. Idempotent."""
        from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

        if isinstance(conditioner, FSDPModule):
            return
        for module in [*self.blocks, *conditioner.wrappers.values(), self, conditioner]:
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        for method in ("encode", "enter"):
            register_fsdp_forward_method(conditioner, method)


def unpatchify(tokens: Tensor, patch_size: int, height: int) -> Tensor:
    """Rearrange output ``tokens`` (B, F, N, patch_size * patch_size * C) to latents (B, C, F, height, w)."""
    patches = tokens.unflatten(3, (patch_size, patch_size, -1)).unflatten(2, (height // patch_size, -1))
    return patches.permute(0, 6, 1, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4)


def _call_wrapper(wrapper: nn.Module, block: nn.Module, embedding: Any, stream: Stream) -> Stream:
    return wrapper(block, stream, embedding)
