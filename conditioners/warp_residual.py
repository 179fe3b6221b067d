"""Starts from the kinematic warp, and learns what it misses: objects, shadows, cables and calibration errors."""

from ioi_lightning.models.unet_head import UNetHead

from .channels import Channels


class WarpResidual(Channels):
    """The warp's latents are input channels of the transformer, and a pixel head corrects the warp itself."""

    requires = ("warp",)
    pixel_head = UNetHead
