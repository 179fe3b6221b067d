"""Build a plan's model on the meta device, to count its parameters and FLOPs without downloading weights."""

from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from experiments.config.plan import Plan
from experiments.estimation.flops import Flops, count_flops
from ioi_lightning.backbone.adapter import Backbone
from ioi_lightning.backbone.family import BackboneFamily
from ioi_lightning.backbone.tiny.family import TINY_FAMILY
from ioi_lightning.backbone.tiny.initialization import build_meta_autoencoder, get_transformer_config
from ioi_lightning.conditioner import Conditioner
from ioi_lightning.controls.control_set import ControlSet
from ioi_lightning.controls.rig import Rig
from ioi_lightning.head import HeadInputs, PixelHead
from ioi_lightning.models.random_inputs import make_random_batch, make_random_text


def build_rest_pose_controls(plan: Plan) -> ControlSet:
    """Build the plan's controls from the robot's rest pose, which gives their shapes without reading any episode."""
    embodiment = plan.clip_index.source.embodiment
    joint_indices = embodiment.robot.get_joint_indices(embodiment.joint_names)
    rest_joints = embodiment.robot.rest_configuration[joint_indices]
    return plan.build_controls(Rig.from_joints(embodiment, rest_joints[None]))


class MetaModel(NamedTuple):
    """A backbone and a conditioner whose parameters have shapes but no values."""

    plan: Plan
    backbone: Backbone
    conditioner: Conditioner
    controls: ControlSet
    head: PixelHead | None

    @classmethod
    def from_plan(cls, plan: Plan) -> Self:
        """Build the model of ``plan``, which must not be a reference row."""
        assert plan.scheme is not None
        config = plan.config
        family = _get_family(plan)
        if plan.pretrained:
            transformer_config = plan.pretrained.config
        else:
            transformer_config = get_transformer_config(config.backbone.small)
        controls = build_rest_pose_controls(plan)
        with torch.device("meta"):
            transformer = family.get_model_class().from_config(transformer_config)
            backbone = family.build_adapter(transformer.requires_grad_(False))
        backbone_spec = backbone.build_spec(plan.geometry.get_latent_shape(config.data), plan.geometry.temporal_stride)
        _ = controls.widths  # Evaluated now, because forward kinematics does not run on the meta device.
        with torch.device("meta"):
            conditioner, head = plan.scheme.build_modules(backbone_spec, controls, config.model)
            if config.model.lora_rank:
                backbone.add_lora(config.model.lora_rank)
        return cls(plan, backbone, conditioner, controls, head)

    @property
    def has_text_encoder(self) -> bool:
        """Whether the text context comes from an encoder. Otherwise it is all zeros, and text attention is skipped."""
        return bool(self.plan.pretrained and self.plan.pretrained.has_text_encoder)

    @property
    def trainable_params(self) -> int:
        """The number of trainable parameters."""
        modules = nn.ModuleList(module for module in (self.backbone, self.conditioner, self.head) if module is not None)
        parameters = modules.parameters()
        return sum(parameter.numel() for parameter in parameters if parameter.requires_grad)

    def count_clip_flops(self) -> Flops:
        """Count the FLOPs of one training clip, including a pixel head and the decoding of its input."""
        head_only = self.plan.config.model.head_only
        counts = [] if head_only else [self._count_transformer_flops()]
        if self.head:
            counts.append(self._count_head_flops(self.head))
        if self.head and not head_only:
            counts.append(self._count_decoder_flops())
        return Flops(*map(sum, zip(*counts)))

    def _count_decoder_flops(self) -> Flops:
        plan = self.plan
        data = plan.config.data
        if plan.pretrained:
            autoencoder = plan.pretrained.build_meta_autoencoder()
        else:
            autoencoder = build_meta_autoencoder(plan.config.backbone.small)
        latents = torch.empty(1, plan.geometry.channels, *plan.geometry.get_latent_shape(data), device="meta")
        return count_flops(lambda: autoencoder.decode_values(latents[:, :, data.memory :]))

    def _count_head_flops(self, head: PixelHead) -> Flops:
        frame_count = self.controls.head_frames
        frames = torch.empty(frame_count, 3, *head.spec.size, device="meta")
        images = frames[:, None].expand(-1, head.spec.images, -1, -1, -1)
        inputs = HeadInputs(frames, frames, images, frames.new_empty(frame_count, head.spec.vectors))
        return count_flops(lambda: head(inputs))

    def _count_transformer_flops(self) -> Flops:
        family = _get_family(self.plan)
        data = self.plan.config.data
        history_length = data.memory + self.plan.geometry.count_latent_frames(data.history)
        token_count = family.count_text_tokens(1) if self.has_text_encoder else 0  # an empty prompt has one token

        def run_forward() -> Tensor:
            text = make_random_text(1, token_count, self.backbone.config[family.text_width_key], family.text_length)
            batch = make_random_batch(self.controls, self.plan.geometry, text)
            history, future = batch.latents.tensor_split([history_length], 2)
            embedding = self.conditioner.encode(batch.controls)
            return self.backbone.predict_velocity(
                history, future, torch.empty(1), text, self.conditioner, embedding, batch.context_frames
            )

        with torch.device("meta"):
            return count_flops(run_forward)


def _get_family(plan: Plan) -> BackboneFamily:
    return plan.pretrained.family if plan.pretrained else TINY_FAMILY


def estimate_clip_flops(plan: Plan) -> Flops:
    """Count one clip's FLOPs. If the scheme cannot run on the meta device, count those of the backbone alone."""
    model = MetaModel.from_plan(plan)
    try:
        return model.count_clip_flops()
    except Exception:
        unconditional_model = model._replace(conditioner=Conditioner(model.conditioner.spec))
        forward = unconditional_model.count_clip_flops().forward
        return Flops(forward, backward=forward)  # a frozen layer costs the same in both passes


def count_training_flops(plan: Plan, steps: int) -> float | None:
    """Return the FLOPs of ``steps`` steps, or None if nothing trains or the scheme cannot run on the meta device."""
    try:
        flops = MetaModel.from_plan(plan).count_clip_flops()
    except Exception:
        return None
    return float(steps * plan.config.data.batch_size * flops.total) if flops.backward else None
