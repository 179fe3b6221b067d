"""Send a video to each logger that can show one."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from ioi_lightning.media.visualization import encode_gif, make_gif_summary


def can_log_video(logger: Logger) -> bool:
    """Return whether ``logger`` is TensorBoard's or MLflow's, or has a method ``log_video`` like that of W&B."""
    return isinstance(logger, TensorBoardLogger | MLFlowLogger) or hasattr(type(logger), "log_video")


def log_video(loggers: Iterable[Logger], key: str, video: np.ndarray, step: int) -> None:
    """Log the uint8 frames ``video`` (T, H, W, 3) as a GIF. Every logger must satisfy ``can_log_video``."""
    content = encode_gif(video)
    with TemporaryDirectory() as temp_directory:
        file = Path(temp_directory, f"step-{step:07}.gif")
        file.write_bytes(content)
        for logger in loggers:
            match logger:
                case TensorBoardLogger():
                    logger.experiment._get_file_writer().add_summary(make_gif_summary(key, content), step)
                case MLFlowLogger():
                    logger.experiment.log_artifact(logger.run_id, str(file), key)
                case WandbLogger():
                    logger.log_video(key, [str(file)], step, format=["gif"])
                case _:
                    logger.log_video(key, [str(file)], step)  # type: ignore[attr-defined]
