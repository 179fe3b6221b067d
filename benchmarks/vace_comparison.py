"""Two implementations of one function: our side branch on a frozen Wan, and diffusers' VACE with the same weights."""

import copy
from typing import Any, Literal

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel, WanVACETransformer3DModel
from torch import Tensor, nn

from conditioners._side_branch import add_side_branch
from ioi_lightning.backbone.wan.adapter import WanBackbone
from ioi_lightning.conditioner import Conditioner, Controls, Spec, Stream, patchify
from ioi_lightning.config.settings import ModelSettings
from ioi_lightning.kernels.linear import linear, use_onednn_linear
from ioi_lightning.models import flow_matching
from ioi_lightning.models.random_inputs import make_random_text
from ioi_lightning.optim.factory import create_optimizer

type Implementation = Literal["ioi", "diffusers"]

IMPLEMENTATIONS: tuple[Implementation, ...] = ("ioi", "diffusers")
_SIDE_BLOCK_INTERVAL = 2
_VIEW_COUNT = 3


class _VaceConditioner(Conditioner):
    """Our side branch with the embedding and weights of ``vace``, whose side blocks get a zero text attention."""

    def __init__(self, spec: Spec, vace: Any) -> None:
        super().__init__(spec)
        self.patch_embedding = copy.deepcopy(vace.vace_patch_embedding)
        self.project = copy.deepcopy(vace.vace_blocks[0].proj_in)
        add_side_branch(self, _SIDE_BLOCK_INTERVAL)
        wrapper: Any
        for wrapper, vace_block in zip(self.wrappers.values(), vace.vace_blocks):
            wrapper.side.wan.load_state_dict(vace_block.state_dict(), strict=False)
            wrapper.hint.load_state_dict(vace_block.proj_out.state_dict())
            for parameter in vace_block.attn2.to_out[0].parameters():
                nn.init.zeros_(parameter)
        use_onednn_linear(self)

    def encode(self, controls: Controls) -> Tensor:
        patches = patchify(controls.triview.flatten(1, 2), self.spec.patch)
        return self.project(linear(patches, self.patch_embedding.weight.flatten(1), self.patch_embedding.bias))

    def enter(self, stream: Stream, embedding: Tensor) -> Stream:
        return stream._replace(side=stream.tokens + embedding)


def _freeze_backbone(model: Any, use_bfloat16: bool) -> Any:
    """Freeze all but VACE's side branch. With ``use_bfloat16``, cast the frozen weights as ``from_pretrained`` does."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith("vace_"))
        needs_float32 = any(module_name in name for module_name in model._keep_in_fp32_modules)
        if use_bfloat16 and not parameter.requires_grad and not needs_float32:
            parameter.data = parameter.data.bfloat16()
    return model


class VaceComparison:
    """Both models and their random inputs, on torch's default device.

    Args:
        transformer_config: The keyword arguments of ``WanTransformer3DModel``.
        latent_shape: (F, h, w).
        batch_size: The number of clips.
        settings: Selects the sampling steps and our optimizer. The baseline always uses AdamW, the cheaper one.
        use_bfloat16: Whether to compute under bfloat16 autocast.
        token_count: The length of the prompt.
        padded_length: The length to which the baseline pads the prompt.
    """

    def __init__(
        self,
        transformer_config: dict[str, Any],
        latent_shape: tuple[int, int, int],
        batch_size: int,
        settings: ModelSettings,
        use_bfloat16: bool,
        token_count: int = 0,
        padded_length: int = 1,
    ) -> None:
        torch.manual_seed(0)
        self.sample_steps = settings.sample_steps
        self.use_bfloat16 = use_bfloat16
        channels = transformer_config["in_channels"]
        vace = WanVACETransformer3DModel(
            **transformer_config,
            vace_layers=list(range(0, transformer_config["num_layers"], _SIDE_BLOCK_INTERVAL)),
            vace_in_channels=_VIEW_COUNT * channels,
        )
        self.vace = _freeze_backbone(vace, use_bfloat16)
        transformer = _freeze_backbone(WanTransformer3DModel(**transformer_config), use_bfloat16)
        transformer.load_state_dict(self.vace.state_dict(), strict=False)
        self.backbone = WanBackbone(transformer)
        self.conditioner = _VaceConditioner(self.backbone.build_spec(latent_shape, 4), self.vace)

        self.latents = torch.randn(batch_size, channels, *latent_shape)
        self.renders = torch.randn(batch_size, _VIEW_COUNT, channels, *latent_shape)
        self.text = make_random_text(batch_size, token_count, transformer_config["text_dim"], padded_length)
        self.padded_text = F.pad(self.text.tokens, (0, 0, 0, padded_length - token_count - 1))
        self.size = f"{batch_size} x {torch.Size(self.conditioner.spec.grid).numel()} tokens"

        vace_parameters = [parameter for parameter in self.vace.parameters() if parameter.requires_grad]
        self.optimizers = {
            "ioi": create_optimizer(list(self.conditioner.parameters()), settings, use_bfloat16),
            "diffusers": torch.optim.AdamW(vace_parameters),
        }
        for optimizer in self.optimizers.values():
            optimizer.param_groups[0]["lr"] = 0.0  # Keeps the weights of both models equal.

    def compile_blocks(self) -> None:
        """Apply ``torch.compile`` to each block of both models."""
        self.backbone.compile_blocks(self.conditioner)
        for block in (*self.vace.blocks, *self.vace.vace_blocks):
            block.compile(dynamic=False)

    def build_velocity_field(self, implementation: Implementation) -> flow_matching.VelocityField:
        """Return the velocity field of the frames after the first. All frames share a timestep, as VACE requires."""
        if implementation == "ioi":
            with self._autocast():
                embedding = self.conditioner.encode(Controls(triview=self.renders))
        else:
            embedding = self.renders.flatten(1, 2)

        def predict_velocity(future: Tensor, tau: Tensor) -> Tensor:
            latents = torch.cat([self.latents[:, :, :1], future], 2)
            timesteps = flow_matching.TIMESTEP_COUNT * (1 - tau)
            with self._autocast():
                if implementation == "ioi":
                    frame_timesteps = timesteps[:, None].expand(-1, latents.shape[2])
                    return -self.backbone(latents, frame_timesteps, self.text, 1, self.conditioner, embedding)
                output = self.vace(latents, timesteps, self.padded_text, control_hidden_states=embedding).sample
                return -output[:, :, 1:].float()

        return predict_velocity

    def run_training_step(self, implementation: Implementation) -> Tensor:
        """Take one optimizer step, and return the gradient of the side branch's patch embedding."""
        future = self.latents[:, :, 1:]
        tau = torch.linspace(0.1, 0.9, len(future)).to(future)
        optimizer = self.optimizers[implementation]
        optimizer.zero_grad()
        velocity = self.build_velocity_field(implementation)
        flow_matching.compute_loss(velocity, future, future.flip(0), tau)[0].mean().backward()
        optimizer.step()
        layer = self.conditioner.patch_embedding if implementation == "ioi" else self.vace.vace_patch_embedding
        return layer.weight.grad

    @torch.no_grad()
    def sample_latents(self, implementation: Implementation) -> Tensor:
        """Return the future latents after ``sample_steps`` Euler steps."""
        latents = self.latents[:, :, 1:]
        velocity = self.build_velocity_field(implementation)
        if implementation == "ioi":
            return flow_matching.sample_latents(velocity, latents, "euler", self.sample_steps, 1.0)
        for step in range(self.sample_steps):
            tau = torch.full((len(latents),), step / self.sample_steps).to(latents)
            latents = latents + velocity(latents, tau) / self.sample_steps
        return latents

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.latents.device.type, torch.bfloat16, self.use_bfloat16)
