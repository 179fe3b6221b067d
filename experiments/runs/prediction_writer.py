"""The callback that writes the videos of ``ioi predict``."""

from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import BasePredictionWriter

from ioi_lightning.media.video import write_mp4

_FPS = 5


class PredictionVideoWriter(BasePredictionWriter):
    """Writes the future frames of each clip as ``truth/clip<id>.mp4`` and ``prediction/clip<id>.mp4``."""

    def __init__(self, output_directory: Path) -> None:
        super().__init__(write_interval="batch")
        self.output_directory = output_directory

    def write_on_batch_end(
        self, trainer: Any, pl_module: Any, prediction: Any, batch_indices: Any, batch: Any, *_: Any, **__: Any
    ) -> None:
        for clip_id, truth, predicted_frames in zip(batch.ids, batch.truth or (), prediction.frames):
            videos = {"truth": truth.frames[-len(predicted_frames) :], "prediction": predicted_frames}
            for name, video in videos.items():
                write_mp4(self.output_directory / name / f"clip{clip_id}.mp4", video.cpu().numpy(), _FPS)
