"""The contract tests that every conditioning scheme must pass. ``ioi check FILE.py`` runs them all.

To run them in your own test suite::

    @pytest.mark.parametrize("check", CHECKS)
    def test_contract(check):
        check(MyScheme)
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ioi_lightning.backbone.family import BackboneFamily
from ioi_lightning.backbone.registry import load_descriptors
from ioi_lightning.conditioner import Conditioner, Controls
from ioi_lightning.controls.base import Control, VectorControl
from ioi_lightning.controls.lookup import find_control
from ioi_lightning.head import HeadInputs
from ioi_lightning.models.scheme_harness import (
    FRAME_COUNT,
    TEMPORAL_STRIDE,
    SchemeHarness,
    build_control_set,
    build_head_with_inputs,
    get_example_episode,
    get_trainable_parameters,
)
from ioi_lightning.models.schemes import Scheme
from ioi_lightning.plugins.loader import find_subclasses, is_plugin, load_plugin

type SchemeLike = type[Conditioner] | Scheme


class ContractError(AssertionError):
    """A scheme has failed a check."""


def load_scheme_to_check(name: str, options: dict[str, Any]) -> Scheme:
    """Return the scheme ``name``. For a file that defines only a control, return the simplest scheme that reads it."""
    if is_plugin(name):
        module = load_plugin(Path(name))
        if find_subclasses(module, Control) and not find_subclasses(module, Conditioner):
            scheme_name = "additive" if issubclass(find_control(name), VectorControl) else "channels"
            return Scheme(scheme_name, {"controls": [name]})
    return Scheme(name, options)


def _run_on_each_family(check: Callable[[Scheme, BackboneFamily], None]) -> Callable[[SchemeLike], None]:
    def run_check(scheme: SchemeLike) -> None:
        for family in load_descriptors(BackboneFamily).values():
            try:
                if family.build_test_config:
                    check(_to_scheme(scheme), family)
            except ContractError as error:
                raise ContractError(f"{error} The backbone was a {family.class_name}.") from None

    run_check.__name__ = check.__name__
    run_check.__doc__ = check.__doc__
    return run_check


@_run_on_each_family
def check_backbone_stays_frozen(scheme: Scheme, family: BackboneFamily) -> None:
    """Check that the scheme shares no parameter with the backbone, and that a training step changes none."""
    harness = SchemeHarness(scheme, family)
    initial_weights = {name: parameter.clone() for name, parameter in harness.backbone.named_parameters()}
    shared_parameters = set(harness.backbone.parameters()) & set(harness.conditioner.parameters())
    _require(not shared_parameters, "The scheme shares parameters with the backbone. Use spec.copy_block.")
    for name, gradient in _compute_gradients(harness.trainable_parameters, harness(harness.controls)).items():
        if gradient is not None:
            harness.trainable_parameters[name].data -= gradient
    for name, parameter in harness.backbone.named_parameters():
        is_frozen = not parameter.requires_grad and parameter.equal(initial_weights[name])
        _require(is_frozen, f"The backbone's {name} is not frozen.")


@_run_on_each_family
def check_every_parameter_has_a_gradient(scheme: Scheme, family: BackboneFamily) -> None:
    """Check that every trainable parameter receives a nonzero gradient."""
    harness = SchemeHarness(scheme, family)
    _require_gradients(_compute_gradients(harness.trainable_parameters, harness(harness.controls)))


@_run_on_each_family
def check_output_depends_on_actions(scheme: Scheme, family: BackboneFamily) -> None:
    """Check that replacing any one control changes the output."""
    harness = SchemeHarness(scheme, family)
    baseline = harness(harness.controls)
    for name in harness.controls:
        output = harness(harness.controls._replace(**{name: harness.other_controls[name]}))
        _require(not torch.allclose(output, baseline, atol=1e-5), f"The output ignores '{name}'.")


@_run_on_each_family
def check_actions_align_with_frames(scheme: Scheme, family: BackboneFamily) -> None:
    """Check that changing a control at frame k mainly changes the latent frame that contains frame k."""
    harness = SchemeHarness(scheme, family, per_frame_attention=True)
    baseline = harness(harness.controls, history_length=0)
    for name, other_control in harness.other_controls.items():
        frame_step = 1 if other_control.ndim == 3 else TEMPORAL_STRIDE
        for frame_index in range(0, FRAME_COUNT, frame_step):
            latent_index = math.ceil(frame_index / TEMPORAL_STRIDE)
            control = harness.controls[name].clone()
            if control.ndim == 3:
                control[:, frame_index] = other_control[:, frame_index]
            else:
                control[..., latent_index, :, :] = other_control[..., latent_index, :, :]
            output = harness(harness.controls._replace(**{name: control}), history_length=0)
            response = (output - baseline).square().sum((0, 1, 3, 4))  # F
            _require(
                response[latent_index] > response.sum() / 2,
                f"'{name}' of frame {frame_index} should act mainly on latent frame {latent_index}, but acts on "
                f"{int(response.argmax())}.",
            )


@_run_on_each_family
def check_clips_are_independent(scheme: Scheme, family: BackboneFamily) -> None:
    """Check that a clip's output does not depend on the controls of other clips in the batch."""
    harness = SchemeHarness(scheme, family)
    mixed_controls = Controls()
    for name, control in harness.controls.items():
        mixed_controls[name] = torch.cat([control[:1], harness.other_controls[name][1:]])
    is_independent = torch.allclose(harness(mixed_controls)[0], harness(harness.controls)[0], atol=1e-5)
    _require(is_independent, "A clip's output depends on another clip.")


@_run_on_each_family
def check_calls_are_stateless(scheme: Scheme, family: BackboneFamily) -> None:
    """Check that interleaved calls, as in guidance, and recomputed blocks, as in checkpointing, change no result."""
    hint = "Keep all state in the result of encode()."
    harness = SchemeHarness(scheme, family)
    expected_output = harness(harness.controls)
    expected_gradients = _compute_gradients(harness.trainable_parameters, expected_output)

    harness.backbone.gradient_checkpointing = True
    embedding = harness.conditioner.encode(harness.controls)
    other_embedding = harness.conditioner.encode(harness.other_controls)
    output = harness.predict(embedding)
    harness.predict(other_embedding)
    _require(torch.allclose(output, expected_output, atol=1e-5), f"The output depends on an earlier call. {hint}")
    for name, actual in _compute_gradients(harness.trainable_parameters, output).items():
        expected = expected_gradients[name]
        if actual is None or expected is None:
            is_unchanged = actual is expected
        else:
            is_unchanged = torch.allclose(actual, expected, atol=1e-6)
        _require(is_unchanged, f"The gradient of {name} changes under gradient checkpointing. {hint}")


@_run_on_each_family
def check_mixed_precision(scheme: Scheme, family: BackboneFamily) -> None:
    """Check that the output under bfloat16 autocast is within 5% of the float32 output."""
    harness = SchemeHarness(scheme, family)
    with torch.autocast("cpu", torch.bfloat16):
        actual = harness(harness.controls)
    expected = harness(harness.controls)
    is_close = (actual - expected).norm() < 0.05 * expected.norm()
    _require(is_close, "The output under bfloat16 autocast differs from the float32 output by more than 5%.")


def check_controls_are_per_frame(scheme: SchemeLike) -> None:
    """Check that each control is the same for a whole episode, as in training, and frame by frame, as in rollouts.

    A row of a control that reads the history may also depend on earlier rows.
    """
    _, episode = get_example_episode()
    history = episode.frames[:1]
    for name, control in build_control_set(_to_scheme(scheme).controls).parts.items():
        camera = episode.camera if control.calibrated or control.infers_camera else None
        episode_track = control.compute_track(episode.joints, camera, history).astype(float)
        frame_values = []
        for index in range(len(episode.joints)):
            rows = slice(0 if control.reads_history else index, index + 1)
            frame_camera = None if camera is None else camera.rows(rows)
            frame_values.append(control.compute_track(episode.joints[rows], frame_camera, history)[-1])
        _require(np.ptp(episode_track, axis=0).any(), f"The control '{name}' does not change as the robot moves.")
        is_per_frame = np.allclose(episode_track, frame_values, atol=1e-4)
        dependency = "later" if control.reads_history else "other"
        _require(is_per_frame, f"A row of the control '{name}' depends on {dependency} rows.")


def check_pixel_head(scheme: SchemeLike) -> None:
    """Check that a scheme's head keeps the frames' shape, treats them independently, and trains every parameter."""
    if _to_scheme(scheme).conditioner_class.pixel_head is None:
        return
    head, inputs, other_inputs = build_head_with_inputs(_to_scheme(scheme))
    frames = head(inputs)
    expected_shape = tuple(inputs.decoded.shape)
    _require(frames.shape == expected_shape, f"The head returns {tuple(frames.shape)}, not {expected_shape}.")
    mixed_inputs = HeadInputs(*(torch.cat([first[:1], other[1:]]) for first, other in zip(inputs, other_inputs)))
    is_independent = torch.allclose(head(mixed_inputs)[0], frames[0], atol=1e-4)
    _require(is_independent, "The head's output for a frame depends on another frame, or on an earlier call.")
    loss = head.compute_loss(frames, other_inputs.decoded).sum()
    _require_gradients(_compute_gradients(get_trainable_parameters(head), loss))


CHECKS = (
    check_backbone_stays_frozen,
    check_every_parameter_has_a_gradient,
    check_output_depends_on_actions,
    check_actions_align_with_frames,
    check_clips_are_independent,
    check_calls_are_stateless,
    check_mixed_precision,
    check_controls_are_per_frame,
    check_pixel_head,
)
"""Functions that take a conditioner class or a ``Scheme``, and raise ``ContractError`` if it fails."""


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise ContractError(message)


def _require_gradients(gradients: dict[str, Tensor | None]) -> None:
    for name, gradient in gradients.items():
        _require(gradient is not None and gradient.any(), f"{name} gets no gradient, which would also crash DDP.")


def _to_scheme(scheme: SchemeLike) -> Scheme:
    return scheme if isinstance(scheme, Scheme) else Scheme(scheme)


def _compute_gradients(parameters: dict[str, nn.Parameter], output: Tensor) -> dict[str, Tensor | None]:
    """Return the gradient of the mean squared ``output`` for each trainable parameter, or None if it is unused."""
    if not parameters:
        return {}
    _require(output.requires_grad, "The output does not depend on any trainable parameter.")
    gradients = torch.autograd.grad(output.square().mean(), list(parameters.values()), allow_unused=True)
    return dict(zip(parameters, gradients))
