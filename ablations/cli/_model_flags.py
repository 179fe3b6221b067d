"""The flags of the commands that load a trained model."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from ablations.cli._flag_types import parse_positive_int

if TYPE_CHECKING:
    from ioi_lightning.models.world_model import WorldModel

CHECKPOINT_HELP = "a run directory, its model directory, its last.ckpt, or demo for the bundled model"


def add_model_flags(parser: ArgumentParser) -> None:
    """Add the flags that ``load_model`` reads."""
    add_flag = parser.add_argument
    add_flag(
        "--sample-steps", type=parse_positive_int, metavar="N", help="number of sampling steps (default: the model's)"
    )
    add_flag(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE.py",
        help="a custom scheme, control or reader that the model was trained with",
    )
    add_flag("--backbone", metavar="PATH_OR_ID", help="new location of the model's pretrained backbone, if it moved")


def load_model(checkpoint: str, arguments: Namespace) -> WorldModel:
    """Load ``checkpoint`` with the flags of ``add_model_flags``."""
    from ioi_lightning.env.loading import open_model

    overrides = {"backbone": arguments.backbone} if arguments.backbone else {}
    return open_model(checkpoint, plugin=arguments.plugin, sample_steps=arguments.sample_steps, **overrides)
