"""Run a ``CosmosTransformer3DModel`` block by block, so that a conditioner can wrap each block."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ioi_lightning.backbone.adapter import NOISE_TIMESTEP, Backbone, TextEmbedding, unpatchify
from ioi_lightning.backbone.cosmos.block import CosmosBlock, project_time
from ioi_lightning.conditioner import Conditioner, Stream, patchify
from ioi_lightning.kernels.linear import use_onednn_linear
from ioi_lightning.kernels.modulation import apply_modulated_layer_norm


class CosmosBackbone(Backbone):
    """The adapter for Cosmos-Predict2.5, which shares the weights of ``transformer``.

    The text encoder has already applied the weight of ``crossattn_proj``, so only its bias and its GELU remain.
    """

    lora_targets = r".*\.(attn1\.(to_q|to_k|to_v|to_out\.0)|ff\.net\.(0\.proj|2))"
    history_timestep = 0.1

    def __init__(self, transformer: Any) -> None:
        super().__init__(transformer.config)
        self.rope = transformer.rope
        self.patch_embed = transformer.patch_embed
        self.time_embed = transformer.time_embed
        self.text_bias = transformer.crossattn_proj[0].bias
        blocks = transformer.transformer_blocks
        self.blocks = nn.ModuleList(CosmosBlock(block, is_last=block is blocks[-1]) for block in blocks)
        self.norm_out = transformer.norm_out
        self.proj_out = transformer.proj_out
        use_onednn_linear(self)

    def get_diffusers_state_dict(self) -> dict[str, Tensor]:
        state_dict = self.state_dict()
        state_dict["crossattn_proj.0.bias"] = state_dict.pop("text_bias")
        return {re.sub(r"^(blocks\.\d+)\.cosmos", r"transformer_\1", key): weight for key, weight in state_dict.items()}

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
        patch_size = self.config.patch_size[1]
        text = text.pad_to_multiple(self._text_multiple)
        # Two more input channels: a mask of the history frames, and a mask of padding, of which there is none.
        masks = torch.zeros_like(latents[:, :1]).repeat(1, 2, 1, 1, 1)
        masks[:, 0, :history_length] = 1
        tokens = self.patch_embed.proj(patchify(torch.cat([latents, masks], 1), patch_size)).float()  # B F N D
        time_outputs = self.time_embed(tokens, timesteps.flatten() / NOISE_TIMESTEP)
        modulation, time = (output.float().unflatten(0, timesteps.shape) for output in time_outputs)
        modulation = modulation.unflatten(-1, (3, -1))  # B F 3 D
        # Each table has every angle twice.
        cos, sin = (table.chunk(2, -1)[0].unflatten(0, tokens.shape[1:3]) for table in self.rope(latents))
        stream = Stream(
            tokens=tokens,
            time=time,
            modulation=modulation.repeat(1, 1, 2, 1),
            rope=torch.stack([cos, sin], -1).repeat(1, 1, self.config.num_attention_heads, 1),
            context=F.gelu(text.tokens + self.text_bias),
            context_counts=text.counts,
            history=history_length,
            given=context_frames,
        )
        stream = self.run_blocks(stream, conditioner, embedding)

        output_modulation = modulation[:, :, :2] + project_time(self.norm_out, time)
        shift, scale = output_modulation[:, history_length:].unsqueeze(3).unbind(2)
        video_tokens = stream.tokens[:, history_length:, : tokens.shape[2]]  # Drops tokens that a scheme appended.
        output = self.proj_out(apply_modulated_layer_norm(video_tokens, shift, scale, self.norm_out.norm.eps))
        return unpatchify(output.float(), patch_size, latents.shape[3])
