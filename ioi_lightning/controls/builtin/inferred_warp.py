"""The kinematic warp through a camera that is estimated from the video. The dataset's calibration is never read."""

from collections.abc import Sequence
from dataclasses import fields

from ioi_lightning.calibration.viewpoint import Viewpoint
from ioi_lightning.controls.episode import Episode
from ioi_lightning.controls.rig import Arrays

from .inferred import Inferred
from .warp import Warp


class InferredWarp(Warp, Inferred):  # type: ignore[misc]
    """The output of ``warp``, with the camera of ``inferred``."""

    name = "inferred_warp"
    calibrated = False

    def fit(self, examples: Sequence[Episode]) -> Arrays:
        """Estimate the nominal viewpoint, and the appearance under it."""
        arrays = Inferred.fit(self, examples)
        camera = self.get_calibration(Viewpoint(**arrays))  # type: ignore[arg-type]
        return arrays | self.fit_appearance(examples, [range(len(examples))], camera)

    @property
    def fitted_viewpoint(self) -> Viewpoint:
        """The viewpoint that ``fit`` estimated."""
        return Viewpoint(**{field.name: self.fitted[field.name] for field in fields(Viewpoint)})  # type: ignore[arg-type]
