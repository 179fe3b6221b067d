"""Perceptual and adversarial losses for the refiner, which a pixel loss alone would leave blurry.

As in Projected GAN, small discriminator heads classify the early features of a frozen ImageNet ResNet-18. They converge
in hundreds of steps, where a discriminator on pixels needs many thousands. No metric uses this network.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from ioi_lightning.storage import hub

FEATURE_EXTRACTOR_ID = "timm/resnet18.a1_in1k"

_INPUT_SCALE = 2.2
"""Approximates ImageNet's standardization for frames in [-1, 1]."""
_PERCEPTUAL_WEIGHT = 0.5
_ADVERSARIAL_WEIGHT = 0.03


def download_feature_extractor() -> Path:
    """Download the ResNet-18 weights unless they are cached, and return their path."""
    return hub.download_file(FEATURE_EXTRACTOR_ID, "model.safetensors")


def _load_feature_stages() -> list[nn.Module]:
    """Return the stem and the first two residual stages of the frozen ResNet-18."""
    from torchvision.models import resnet18

    resnet = resnet18().eval().requires_grad_(False).to(memory_format=torch.channels_last)
    resnet.load_state_dict(load_file(download_feature_extractor()))
    stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.relu)
    return [stem, nn.Sequential(resnet.maxpool, resnet.layer1), resnet.layer2]


def _build_head(input_layer: nn.Conv2d) -> nn.Module:
    return nn.Sequential(
        input_layer, nn.LeakyReLU(0.2), nn.Conv2d(32, 32, 3, padding=1), nn.LeakyReLU(0.2), nn.Conv2d(32, 1, 1)
    )


class FeatureDiscriminator(lightning.Callback):
    """One discriminator head for each feature stage, with their own optimizer.

    It is a callback so that Lightning saves its state in checkpoints.

    Args:
        device: The device of the frames.
        state_key: The key of its state in a checkpoint. It must differ between the discriminators of one Trainer.
    """

    def __init__(self, device: torch.device, state_key: str = "Critic") -> None:
        self._state_key = state_key
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self._stages = [stage.to(device) for stage in _load_feature_stages()]
            input_layers = nn.Conv2d(64, 32, 2, stride=2), nn.Conv2d(64, 32, 1), nn.Conv2d(128, 32, 3, padding=1)
            self._heads = nn.ModuleList(map(_build_head, input_layers))
        self._heads.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._optimizer = torch.optim.Adam(self._heads.parameters(), lr=2e-3, betas=(0.5, 0.99))

    def compute_loss(self, frames: Tensor, targets: Tensor) -> Tensor:
        """Update the heads by one step, and then return the generator's perceptual and adversarial loss.

        Args:
            frames: Generated frames (N, 3, H, W) in [-1, 1].
            targets: The corresponding real frames, of the same shape.
        """
        fake_features = self._extract_features(frames)
        real_features = self._extract_features(targets)
        self._update_heads([features.detach() for features in fake_features], real_features)
        perceptual_loss = sum((fake - real).square().sum(1).mean() for fake, real in zip(fake_features, real_features))
        adversarial_loss = self._compute_gan_loss(fake_features, is_real=True)
        return _PERCEPTUAL_WEIGHT * perceptual_loss + _ADVERSARIAL_WEIGHT * adversarial_loss

    def _extract_features(self, frames: Tensor) -> list[Tensor]:
        """Return the feature map of each stage, normalized to unit length along the channels."""
        hidden_states = (_INPUT_SCALE * frames).contiguous(memory_format=torch.channels_last)
        features = []
        for stage in self._stages:
            hidden_states = stage(hidden_states)
            features.append(F.normalize(hidden_states.float(), dim=1, eps=1e-3))
        return features

    def _update_heads(self, fake_features: Sequence[Tensor], real_features: Sequence[Tensor]) -> None:
        self._heads.requires_grad_(True)
        self._optimizer.zero_grad()
        fake_loss = self._compute_gan_loss(fake_features, is_real=False)
        real_loss = self._compute_gan_loss(real_features, is_real=True)
        (fake_loss + real_loss).backward()
        self._optimizer.step()
        self._heads.requires_grad_(False)
        torch.clear_autocast_cache()  # it holds copies of the weights from before the step

    def _compute_gan_loss(self, features: Sequence[Tensor], is_real: bool) -> Tensor:
        """Return the non-saturating GAN loss for the label ``is_real``, summed over the heads."""
        sign = -1 if is_real else 1
        head_logits = [head(8 * feature_map).float() for head, feature_map in zip(self._heads, features)]
        return torch.stack([F.softplus(sign * logits).mean() for logits in head_logits]).sum()

    @property
    def state_key(self) -> str:
        return self._state_key

    def state_dict(self) -> dict[str, Any]:
        return {"adversaries": self._heads.state_dict(), "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._heads.load_state_dict(state_dict["adversaries"])
        self._optimizer.load_state_dict(state_dict["optimizer"])
