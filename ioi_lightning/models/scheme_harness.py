"""Run a scheme on a tiny random backbone with controls from one simulated episode, for the contract tests."""

from dataclasses import asdict
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ioi_lightning.backbone.adapter import Backbone, TextEmbedding
from ioi_lightning.backbone.block import Block
from ioi_lightning.backbone.family import BackboneFamily
from ioi_lightning.backbone.wan.family import WAN
from ioi_lightning.calibration.viewpoint import Viewpoint
from ioi_lightning.conditioner import Controls
from ioi_lightning.config.settings import DataSettings, ModelSettings
from ioi_lightning.controls.base import Control, VectorControl
from ioi_lightning.controls.control_set import ControlSet
from ioi_lightning.controls.episode import Episode
from ioi_lightning.controls.rig import Rig
from ioi_lightning.data.caches.rig_fitting import add_statistics, fit_control
from ioi_lightning.head import HeadInputs, PixelHead
from ioi_lightning.models.random_inputs import make_random_controls
from ioi_lightning.models.schemes import Scheme
from ioi_lightning.sim.simulated_source import SimulatedSource

_CLIP_COUNT = 2
_CHANNELS = 6
_LATENT_SHAPE = (4, 4, 6)
_DATA = DataSettings(size=(32, 48))

TEMPORAL_STRIDE = 4
FRAME_COUNT = 1 + TEMPORAL_STRIDE * (_LATENT_SHAPE[0] - 1)


class SchemeHarness:
    """A conditioner and a backbone of ``family``, with seeded inputs and two independent sets of controls.

    The conditioner's parameters are perturbed, because a zero-initialized layer would mask all layers before it. With
    ``per_frame_attention``, an action affects only the frames into which it is injected.
    """

    def __init__(self, scheme: Scheme, family: BackboneFamily = WAN, per_frame_attention: bool = False) -> None:
        control_set = build_control_set(scheme.controls)
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.backbone = _create_backbone(family, per_frame_attention)
            self._text_width = self.backbone.config[family.text_width_key]
            backbone_spec = self.backbone.build_spec(_LATENT_SHAPE, TEMPORAL_STRIDE)
            self.conditioner = scheme(scheme.complete_spec(backbone_spec, control_set))
            self.trainable_parameters = get_trainable_parameters(self.conditioner)
            _perturb_parameters(self.conditioner)
            clip_shape = (_CHANNELS, *_LATENT_SHAPE)
            self._latents = torch.randn(_CLIP_COUNT, *clip_shape)
            self.controls = make_random_controls(control_set, _CLIP_COUNT, FRAME_COUNT, clip_shape)
            self.other_controls = make_random_controls(control_set, _CLIP_COUNT, FRAME_COUNT, clip_shape)
            self._context_frames = torch.randint(256, (_CLIP_COUNT, 1, *_DATA.size, 3), dtype=torch.uint8)

    def __call__(self, controls: Controls, history_length: int = 1) -> Tensor:
        """Encode ``controls``, and return the backbone's output."""
        return self.predict(self.conditioner.encode(controls), history_length)

    def predict(self, embedding: Any, history_length: int = 1) -> Tensor:
        """Return the backbone's output (B, C, F - history_length, h, w) for a result of ``conditioner.encode``."""
        text = TextEmbedding(torch.zeros(_CLIP_COUNT, 1, self._text_width), torch.ones(_CLIP_COUNT, 1))
        timesteps = torch.full((_CLIP_COUNT, _LATENT_SHAPE[0]), 600.0)
        return self.backbone(
            self._latents, timesteps, text, history_length, self.conditioner, embedding, self._context_frames
        )


def get_trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters of ``module`` that require a gradient, by name."""
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def _perturb_parameters(module: nn.Module) -> None:
    for parameter in get_trainable_parameters(module).values():
        parameter.data += 0.05 * torch.randn_like(parameter)


def build_head_with_inputs(scheme: Scheme) -> tuple[PixelHead, HeadInputs, HeadInputs]:
    """Return the scheme's pixel head with perturbed parameters, and two independent sets of seeded inputs."""
    control_set = build_control_set(scheme.controls)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        backbone_spec = _create_backbone(WAN, per_frame_attention=False).build_spec(_LATENT_SHAPE, TEMPORAL_STRIDE)
        _, head = scheme.build_modules(backbone_spec, control_set, ModelSettings())
        assert head is not None
        _perturb_parameters(head)
        frame_shape = (3, *head.spec.size)
        shapes = frame_shape, frame_shape, (head.spec.images, *frame_shape), (head.spec.vectors,)
        inputs = [HeadInputs(*(2 * torch.rand(_CLIP_COUNT, *shape) - 1 for shape in shapes)) for _ in range(2)]
    return head, inputs[0], inputs[1]


@cache
def get_example_episode() -> tuple[Rig, Episode]:
    """Return the rig and the first ``FRAME_COUNT`` frames of a simulated episode, with its camera."""
    source = SimulatedSource(_DATA.sim, _DATA.size, _DATA.render.max_faces)
    segment = source.read_episode(0).slice_frames(0, FRAME_COUNT)
    episode = Episode(np.stack(list(segment.frames)), segment.joints, segment.calibration)
    return Rig.from_joints(source.embodiment, segment.joints), episode


def build_control_set(control_classes: list[Any]) -> ControlSet:
    """Return the controls of ``control_classes``, fitted to the example episode."""
    rig, _ = get_example_episode()
    fitted_arrays = {control_class.name: _fit_to_example(control_class) for control_class in control_classes}
    return ControlSet(control_classes, Rig(rig.embodiment, rig.workspace, fitted_arrays), _DATA)


@cache
def _fit_to_example(control_class: type[Control]) -> dict[str, np.ndarray]:
    """Fit a control. Camera estimation is slow and needs far more video, so the ground-truth camera replaces it."""
    rig, episode = get_example_episode()
    if control_class.fits_camera:
        assert episode.camera is not None
        (intrinsics,), (camera_from_world,) = (matrices[0] for matrices in episode.camera)
        viewpoint = Viewpoint(camera_from_world, intrinsics[0, 0] / min(_DATA.size))
        return add_statistics(control_class(rig, _DATA), asdict(viewpoint), [episode])
    if control_class.infers_camera and not issubclass(control_class, VectorControl):
        return {}
    return fit_control(control_class(rig, _DATA), [episode])


class _PerFrameAttention(Block):
    """A mixin that restricts a block's self-attention to each frame."""

    def apply_self_attention(self, tokens: Tensor, rope: Tensor, start_frame: int) -> Tensor:
        apply_attention = super().apply_self_attention  # type: ignore[safe-super]
        frames = range(start_frame, tokens.shape[1])
        return torch.cat([apply_attention(tokens[:, [frame]], rope[[frame]], 0) for frame in frames], 1)


def _create_backbone(family: BackboneFamily, per_frame_attention: bool) -> Backbone:
    assert family.build_test_config is not None
    transformer = family.get_model_class()(**family.build_test_config(_CHANNELS))
    backbone = family.build_adapter(transformer.requires_grad_(False))
    if per_frame_attention:
        for block in backbone.blocks:
            block.__class__ = type(type(block).__name__, (_PerFrameAttention, type(block)), {})
    return backbone
