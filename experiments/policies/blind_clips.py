"""The paper's blind rating protocol: anonymized clips, and the CSV sheets in which raters label them."""

import os
import secrets
from collections.abc import Collection
from pathlib import Path

import numpy as np

from experiments.reporting.spreadsheet import format_csv
from ioi_lightning.errors import InputError
from ioi_lightning.media.csv_table import normalize_column_name, read_text_columns
from ioi_lightning.media.video import write_mp4
from ioi_lightning.sim.tasks import FPS

BLIND_DIRECTORY = "blind"
_SHEET_FILE = "sheet.csv"
_DISPLAY_HEIGHT = 256
_LABEL_BY_ANSWER = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0", "success"), True),
    **dict.fromkeys(("no", "n", "false", "0", "0.0", "failure", "fail"), False),
}


class BlindClipWriter:
    """Writes clips under unseeded random names, so that sorting by name shuffles them irreproducibly."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._instructions: dict[str, str] = {}

    def write_clip(self, video: np.ndarray, instruction: str) -> str:
        """Write ``video`` (T, H, W, 3), upscaled by an integer factor, and return its name without the suffix."""
        name = f"clip-{secrets.token_hex(6)}"
        scale = max(1, _DISPLAY_HEIGHT // video.shape[1])
        write_mp4(self.directory / f"{name}.mp4", video.repeat(scale, 1).repeat(scale, 2), FPS)
        self._instructions[name] = instruction
        return name

    def write_sheet(self) -> None:
        """Write the empty rating sheet, and give all clips its modification time, which hides their order."""
        rows = [
            {"clip": f"{name}.mp4", "task": instruction, "success": ""}
            for name, instruction in sorted(self._instructions.items())
        ]
        sheet_path = self.directory / _SHEET_FILE
        sheet_path.write_bytes(format_csv(rows).encode())
        timestamp = sheet_path.stat().st_mtime
        for row in rows:
            os.utime(self.directory / row["clip"], (timestamp, timestamp))


def read_sheet(path: Path, clip_names: Collection[str]) -> dict[str, bool]:
    """Return one rater's success labels by clip name. Unanswered rows and repeated header rows are skipped."""
    labels: dict[str, bool] = {}
    for line_number, (filename, answer) in read_text_columns(path, ("clip", "success")):
        if not answer or normalize_column_name(filename) == "clip":
            continue
        location = f"{path}, line {line_number}"
        clip_name = filename.casefold().removesuffix(".mp4")
        if clip_name not in clip_names:
            raise InputError(f"{location}: '{filename}' is not a clip of this evaluation. Check the row and DIR.")
        label = _LABEL_BY_ANSWER.get(answer.casefold().replace(",", "."))
        if label is None:
            raise InputError(f"{location}: success is '{answer}'. Enter yes or no, or leave it empty.")
        if labels.setdefault(clip_name, label) != label:
            raise InputError(f"{location}: {filename} is rated both yes and no. Keep one row.")
    if not labels:
        raise InputError(f"{path} contains no ratings. Enter yes or no in the column 'success'.")
    return labels
