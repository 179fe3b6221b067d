"""The training stages in execution order. ``Plan.stages`` holds those that a run's config enables.

Stages import their training code inside methods, so that planning a run does not import Lightning.
"""

from experiments.stages.backbone import Adaptation, AutoencoderPretraining, RefinerPretraining, TransformerPretraining
from experiments.stages.model import ConditionerFitting, RefinerFinetuning

STAGES = (
    AutoencoderPretraining,
    TransformerPretraining,
    RefinerPretraining,
    Adaptation,
    ConditionerFitting,
    RefinerFinetuning,
)
