"""Run a ``WanTransformer3DModel`` block by block, so that a conditioner can wrap each block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ioi_lightning.backbone.adapter import Backbone, TextEmbedding, unpatchify
from ioi_lightning.backbone.wan.block import WanBlock
from ioi_lightning.conditioner import Conditioner, Stream, patchify
from ioi_lightning.kernels.linear import linear, use_onednn_linear
from ioi_lightning.kernels.modulation import apply_modulated_layer_norm

_TEXT_MODULE_NAMES = ("attn2", "norm2", "text_embedder")


class WanBackbone(Backbone):
    """The adapter for Wan, which shares the weights of ``transformer``."""

    lora_targets = r".*\.(attn1\.(to_q|to_k|to_v|to_out\.0)|ffn\.net\.(0\.proj|2))"

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer.config)
        self.rope = transformer.rope
        self.patch_embedding = transformer.patch_embedding
        self.condition_embedder = transformer.condition_embedder
        last_block = transformer.blocks[-1]
        self.blocks = nn.ModuleList(WanBlock(block, is_last=block is last_block) for block in transformer.blocks)
        self.scale_shift_table = transformer.scale_shift_table
        self.proj_out = transformer.proj_out
        use_onednn_linear(self)

    def unfreeze(self) -> None:
        """Unfreeze all but the text layers. Pre-training has no text, so they only add a constant."""
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(not any(module_name in name for module_name in _TEXT_MODULE_NAMES))

    def get_diffusers_state_dict(self) -> dict[str, Tensor]:
        return {key.replace(".wan.", "."): weight for key, weight in self.state_dict().items()}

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
        batch_size, frame_count = timesteps.shape
        patch_size = self.config.patch_size[1]
        embedder = self.condition_embedder
        text = text.pad_to_multiple(self._text_multiple)
        # Disable autocast: bfloat16 rounds timesteps 996 and 997 to the same value.
        with torch.autocast("cpu" if latents.is_meta else latents.device.type, enabled=False):
            time_embedding = embedder.time_embedder(embedder.timesteps_proj(timesteps.flatten()))
        time_embedding = time_embedding.unflatten(0, (batch_size, frame_count))  # B F D
        cos, sin = (table[0, :, 0, ::2].float().unflatten(0, (frame_count, -1)) for table in self.rope(latents))
        patches = patchify(latents, patch_size)
        tokens = linear(patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias)  # B F N D
        stream = Stream(
            tokens=tokens.float(),
            time=time_embedding,
            modulation=embedder.time_proj(F.silu(time_embedding)).float().unflatten(-1, (6, -1)),
            rope=torch.stack([cos, sin], -1).repeat(1, 1, self.config.num_attention_heads, 1),
            context=embedder.text_embedder(text.tokens),
            context_counts=text.counts,
            history=history_length,
            given=context_frames,
        )
        stream = self.run_blocks(stream, conditioner, embedding)

        shift, scale = (self.scale_shift_table + time_embedding[:, history_length:, None]).unsqueeze(3).unbind(2)
        video_tokens = stream.tokens[:, history_length:, : tokens.shape[2]]  # Drops tokens that a scheme appended.
        output = self.proj_out(apply_modulated_layer_norm(video_tokens, shift, scale, self.config.eps)).float()
        return unpatchify(output, patch_size, latents.shape[3])
