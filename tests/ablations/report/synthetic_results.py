"""Write output directories with synthetic results, whose statistics are known."""

import json
from typing import Any, NamedTuple

import numpy as np

from ablations.output_directory import OutputDirectory
from ablations.records import BUDGET_AXIS, FOLD_AXIS
from ablations.report.grouping import build_comparisons
from ablations.report.sections import build_leaderboards, build_sections
from experiments.runs.directory import VALIDATION_FILE
from experiments.runs.records import ValidationCurve

SPECIAL_CHARACTERS = "=cmd|<script>$\\x_ [b]&"
"""A name that needs escaping in CSV, Markdown, HTML and LaTeX."""
EPISODES = list("aabcdefg")
"""The episode of each test clip."""
FRAME_COUNT = 3
"""One context frame and two predicted frames."""
CLIP_OFFSETS = np.linspace(-1, 1, len(EPISODES))
"""Each clip's deviation from a run's mean score, which is the same for all runs."""


class SyntheticRun(NamedTuple):
    arm: str
    metrics: dict[str, Any]
    """Each metric's mean, its value for each clip, or its values (clips, frames). NaN is stored as None."""
    seed: int = 0
    axes: dict[str, Any] = {}  # noqa: RUF012
    test_set: str = "t"
    is_reference: bool = False
    pixel_error: int = 0
    """The prediction minus the ground truth, for every pixel."""
    config: dict[str, Any] = {}  # noqa: RUF012
    result: dict[str, Any] = {}  # noqa: RUF012
    """Further fields of result.json."""
    weights: str = ""
    validation: dict[str, Any] | None = None
    """The content of validation.json."""


def write_study(directory, runs, lower_is_better=(), episodes=EPISODES, format_version=2, **record_fields):
    """Write ``runs`` and a study, by default "mine", which lists each reference row under every seed."""
    all_seeds = sorted({run.seed for run in runs})
    cells = []
    for index, run in enumerate(runs, len(list(directory.glob("runs/run-*")))):
        variant = f"{run.arm}{run.axes}{run.config}"
        run_episodes = [episode + run.test_set for episode in episodes] if FOLD_AXIS in run.axes else episodes
        record = {"id": str(index), "variant": variant, "weights": run.weights}
        _write_run(directory / "runs" / f"run-{index}", record, run, lower_is_better, run_episodes, format_version)
        cell = {"arm": run.arm, "axes": run.axes, "run": str(index), "variant": variant}
        cells += [cell | {"seed": seed} for seed in (all_seeds if run.is_reference else [run.seed])]
    order = len(list(directory.glob("studies/*")))
    record = {"name": "mine", "title": "", "baseline": runs[0].arm, "order": order, "changes": {}, "tuned": False}
    record |= record_fields | {"cells": cells, "format_version": format_version}
    (directory / "studies").mkdir(exist_ok=True)
    (directory / f"studies/{record['name']}.json").write_text(json.dumps(record))


def load_comparisons(directory):
    output_directory = OutputDirectory(directory)
    return build_comparisons(output_directory.read_studies(), output_directory.find_runs())


def load_leaderboards(directory):
    return list(_load_leaderboards_by_tag(directory).values())


def load_sections(directory):
    return build_sections(_load_leaderboards_by_tag(directory))


def get_table_text(table):
    """Return each cell's text with its highlight and its interval, by row name and column name."""
    names = [header.name for header in table.column_headers]
    return {row[0].text: {name: cell.plain_text for name, cell in zip(names, row)} for row in table.cells}


def _load_leaderboards_by_tag(directory):
    output_directory = OutputDirectory(directory)
    return build_leaderboards(output_directory.read_studies(), output_directory.find_runs())


def _make_ground_truth(size=16):
    """Return 4 clips in which frame f of clip c has the gray level 10 * (c * FRAME_COUNT + f)."""
    gray_levels = 10 * np.arange(4 * FRAME_COUNT, dtype=np.uint8).reshape(4, FRAME_COUNT, 1, 1, 1)
    return np.broadcast_to(gray_levels, (4, FRAME_COUNT, size, size, 3))


def _expand_to_frames(value):
    if np.isnan(value).any():
        return None
    return value.tolist() if np.ndim(value) else [value + 0.5, value - 0.5]


def _write_run(directory, record, run, lower_is_better, episodes, format_version):
    clip_values = {name: value if np.ndim(value) else value + CLIP_OFFSETS for name, value in run.metrics.items()}
    frame_values = {name: list(map(_expand_to_frames, values)) for name, values in clip_values.items()}
    config = {"seed": run.seed, "scheme": "x", "constant": 1} | run.axes | run.config
    config.pop(BUDGET_AXIS, None)
    config["metrics"] = config.get("metrics", {}) | {"test": list(run.metrics)}
    record |= {"arm": run.arm, "test_set": run.test_set, "reference": run.is_reference, "config": config}
    result = {
        "metrics": {name: float(np.nanmean(values)) for name, values in clip_values.items()},
        "clips": len(episodes),
        "jackknife": {},
        "trainable_params": 0 if run.is_reference else 5,
        "train_seconds": 1,
        "precision": "32",
    } | run.result
    clips = {"episode": episodes, "task": ["push"] * 4 + [SPECIAL_CHARACTERS] * 4, "metrics": frame_values}
    if format_version >= 2:
        result["columns"] = {}
        for name in run.metrics:
            direction = "lower" if name in lower_is_better else "higher"
            result["columns"][name] = {"better": direction, "digits": 2, "meaning": f"What {name} measures."}
        clips |= {"group": episodes, "recording": ["left", "right"] * 4, "first_frame": list(range(len(episodes)))}
    directory.mkdir(parents=True)
    for name, content in {"run.json": record, "result.json": result, "clips.json": clips}.items():
        (directory / name).write_text(json.dumps(content | {"format_version": format_version}))
    if run.validation:
        ValidationCurve(**run.validation).write(directory / VALIDATION_FILE)
    ground_truth = _make_ground_truth()
    controls = {} if run.is_reference else {"view": 255 - ground_truth}
    np.savez(directory / "videos.npz", truth=ground_truth, prediction=ground_truth + run.pixel_error, **controls)
