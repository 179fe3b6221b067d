"""The report of a policy evaluation: success rates and agreement statistics, from the judge and from human raters."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, product
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib.figure import Figure

from experiments.policies.agreement import Agreement, Estimate, compute_agreement, estimate_success_rate
from experiments.policies.record import RECORD_FILE, EvaluationRecord, Trial
from experiments.reporting.pages import REPORT_FILES, ReportFigure, Section, write_pages
from experiments.reporting.plots import render_png
from experiments.reporting.spreadsheet import format_csv
from experiments.reporting.tables import Table
from ioi_lightning.storage.manifest import OutputManifest

EXAMPLES_FILE = "examples.gif"
_DECODED_ROW_NAME = "simulator, decoded"
_OUTPUT_PATTERNS = (
    *REPORT_FILES,
    "episodes.csv",
    "judge_*.csv",
    "raters_*.csv",
    "figures/judge.png",
    "figures/raters.png",
)
_AGREEMENT_HEADER = (
    "world",
    "Pearson r",
    "mean gap",
    "mean absolute gap",
    "rank violations",
    "MMRV",
    "same outcome, %",
    "kappa",
    "false successes",
    "false failures",
)

type Outcomes = dict[str, np.ndarray]
"""Outcome arrays (tasks, policies, initial states) by name. See ``experiments.policies.agreement``."""


class EvaluationReport:
    """Builds the tables and plots of the evaluation that is stored in ``directory``.

    Attributes:
        trials: The outcome of each episode.
        sections: The sections from the latest call of ``write_files``: the judge's, and then the raters'.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.record = EvaluationRecord.read(directory / RECORD_FILE)
        self.trials = self.record.trials
        self.sections: list[Section] = []
        self._outputs = OutputManifest(directory)
        self._env_names = list(dict.fromkeys(trial.world for trial in self.trials))
        self._task_indices = _index_unique(trial.task for trial in self.trials)
        self._policy_indices = _index_unique(trial.policy for trial in self.trials)
        self._seed_indices = _index_unique(trial.start for trial in self.trials)
        self._simulator_name = self._env_names[0]
        self._true_outcomes = self._build_outcomes(trial.true for trial in self.trials)[self._simulator_name]

    def write_files(self, sheets: Sequence[Mapping[str, bool]] = ()) -> None:
        """Write the CSV files and the pages.

        Args:
            sheets: Each rater's success labels by clip name. If there are any, the report gets a section for them.
        """
        self._outputs.register_existing(*_OUTPUT_PATTERNS, f"figures/{EXAMPLES_FILE}")
        self._outputs.check_patterns_writable(*_OUTPUT_PATTERNS)
        sections = [self._write_section("judge", [trial.judged for trial in self.trials])]
        examples_path = self.directory / EXAMPLES_FILE
        if examples_path.exists():
            caption = "The first initial state of each task, with the last policy."
            sections[0].figures.append(ReportFigure(caption, EXAMPLES_FILE, examples_path.read_bytes()))
        excluded_columns = {"judged_decoded"} if self.record.is_blind else {"judged_decoded", "clip"}
        rows = [trial.model_dump(exclude=excluded_columns) for trial in self.trials]
        if sheets:
            labels, note = _compute_majority_votes(self.trials, sheets)
            sections.append(self._write_section("raters", labels, note))
            rows = [row | {"rated": label} for row, label in zip(rows, labels)]
        self._outputs.write("episodes.csv", format_csv(rows))
        write_pages(self._outputs, sections)
        self.sections = sections

    def _build_outcomes(self, labels: Iterable[bool | None]) -> Outcomes:
        """Arrange one label per trial into an outcome array per environment."""
        shape = len(self._task_indices), len(self._policy_indices), len(self._seed_indices)
        outcomes = {name: np.full(shape, np.nan) for name in self._env_names}
        for trial, label in zip(self.trials, labels):
            index = self._task_indices[trial.task], self._policy_indices[trial.policy], self._seed_indices[trial.start]
            outcomes[trial.world][index] = label
        return outcomes

    def _write_section(
        self, labeller: Literal["judge", "raters"], labels: Sequence[bool | None], note: str = ""
    ) -> Section:
        """Write the CSV files for one source of ``labels``, and return its section of the report."""
        outcomes = self._build_outcomes(labels)
        baseline_name = f"{self._simulator_name}, by the {labeller}"
        predicted_outcomes = {baseline_name: outcomes.pop(self._simulator_name)} | outcomes
        all_outcomes = {self._simulator_name: self._true_outcomes} | predicted_outcomes
        agreements = {
            name: compute_agreement(self._true_outcomes, predicted)
            for name, predicted in predicted_outcomes.items()
            if np.isfinite(predicted).any()
        }
        legend = f"Gaps are in percentage points. '{baseline_name}' measures the labels' accuracy on true videos."
        # Records of release 0.2.0 have no judged_decoded.
        if labeller == "judge" and self.trials[0].judged_decoded is not None:
            decoded_outcomes = self._build_outcomes(trial.judged_decoded for trial in self.trials)
            agreements[_DECODED_ROW_NAME] = compute_agreement(
                self._true_outcomes, decoded_outcomes[self._simulator_name]
            )
            legend += f" '{_DECODED_ROW_NAME}' measures it on their reconstructions by the first model's autoencoder."

        self._outputs.write(f"{labeller}_success.csv", self._format_success_csv(all_outcomes))
        self._outputs.write(f"{labeller}_agreement.csv", _format_agreement_csv(agreements))
        agreement_rows = [[name, *_format_agreement_cells(agreement)] for name, agreement in agreements.items()]
        tables = [
            self._build_success_table(all_outcomes, note),
            Table("Agreement with the simulator's state", _AGREEMENT_HEADER, agreement_rows, legend),
        ]
        png = _plot_success_rates(self._true_outcomes, predicted_outcomes)
        figure = ReportFigure("Each point is one policy on one task.", f"{labeller}.png", png)
        return Section(f"Success by the {labeller}", labeller, tables, [figure])

    def _build_success_table(self, outcomes: Outcomes, note: str) -> Table:
        rows = []
        for task, policy in product(self._task_indices, self._policy_indices):
            index = self._task_indices[task], self._policy_indices[policy]
            rates = [estimate_success_rate(array[index]) for array in outcomes.values()]
            rows.append([task, policy, *map(_format_estimate, rates)])
        caption = (
            f"{len(self._seed_indices)} rollouts of {self.record.steps} steps each, from the same initial states in "
            f"all environments, with Wilson's 95% intervals. {note}"
        )
        return Table("Success, %", ["task", "policy", *outcomes], rows, caption.strip())

    def _format_success_csv(self, outcomes: Outcomes) -> str:
        rows = []
        for name, task, policy in product(outcomes, self._task_indices, self._policy_indices):
            labels = outcomes[name][self._task_indices[task], self._policy_indices[policy]]
            rate = estimate_success_rate(labels)
            row = {"world": name, "task": task, "policy": policy, "rollouts": int(np.isfinite(labels).sum())}
            rows.append(row | {"success": rate.value, "low": rate.low, "high": rate.high})
        return format_csv(rows)


def _index_unique[T](values: Iterable[T]) -> dict[T, int]:
    """Number the distinct ``values`` in order of first occurrence."""
    return {value: index for index, value in enumerate(dict.fromkeys(values))}


def _compute_majority_votes(
    trials: Sequence[Trial], sheets: Sequence[Mapping[str, bool]]
) -> tuple[list[bool | None], str]:
    """Return each trial's majority label, which is None if it is unrated or tied, and a note for the table."""
    labels: list[bool | None] = []
    pair_matches: list[bool] = []
    unrated_count = 0
    for trial in trials:
        clip_name = str(trial.clip)
        votes = [sheet[clip_name] for sheet in sheets if clip_name in sheet]
        margin = votes.count(True) - votes.count(False)
        labels.append(margin > 0 if margin else None)
        pair_matches += [first == second for first, second in combinations(votes, 2)]
        if not votes:
            unrated_count += 1
    note = f"Majority vote of {len(sheets)} sheet(s)."
    if pair_matches:
        note += f" Pairwise agreement between raters is {np.mean(pair_matches):.0%}."
    if None in labels:
        tied_count = labels.count(None) - unrated_count
        note += f" Excluded: {unrated_count} unrated and {tied_count} tied clip(s). Gaps use only the rated episodes."
    return labels, note


def _format_number(value: float, format_spec: str) -> str:
    return "-" if math.isnan(value) else format(value, format_spec)


def _format_estimate(estimate: Estimate, format_spec: str = ".0f", scale: int = 100) -> str:
    value, low, high = (_format_number(scale * number, format_spec) for number in estimate)
    return value if math.isnan(estimate.low) else f"{value} ({low} to {high})"


def _format_agreement_cells(agreement: Agreement) -> list[str]:
    """Return the cells under ``_AGREEMENT_HEADER[1:]``."""
    return [
        _format_estimate(agreement.pearson, ".3f", scale=1),
        _format_estimate(agreement.gap, "+.1f"),
        f"{100 * agreement.absolute_gap:.1f}",
        f"{agreement.violations} of {agreement.pairs}",
        f"{agreement.mmrv:.3f}",
        f"{100 * agreement.episodes:.1f}",
        _format_number(agreement.kappa, ".2f"),
        f"{agreement.false_successes} of {agreement.failures}",
        f"{agreement.false_failures} of {agreement.successes}",
    ]


def _format_agreement_csv(agreements: Mapping[str, Agreement]) -> str:
    """Return a CSV table with one column per statistic, and ``_low`` and ``_high`` columns for each ``Estimate``."""
    rows = []
    for name, agreement in agreements.items():
        row: dict[str, Any] = {"world": name}
        for statistic, value in agreement._asdict().items():
            row.update(zip((statistic, f"{statistic}_low", f"{statistic}_high"), np.atleast_1d(value).tolist()))
        rows.append(row)
    return format_csv(rows)


def _plot_success_rates(true_outcomes: np.ndarray, predicted_outcomes: Outcomes) -> bytes:
    """Return a PNG scatter plot of predicted against true success rates, both over the labelled episodes."""
    figure = Figure((4, 4))
    axes = figure.subplots()
    axes.plot([0, 100], [0, 100], color="grey", linewidth=1)
    for name, predicted in predicted_outcomes.items():
        true_rates, predicted_rates = [], []
        for index in np.ndindex(predicted.shape[:2]):
            is_labelled = ~np.isnan(predicted[index])
            true_rates.append(100 * estimate_success_rate(true_outcomes[index][is_labelled]).value)
            predicted_rates.append(100 * estimate_success_rate(predicted[index]).value)
        axes.scatter(true_rates, predicted_rates, label=name.replace("$", r"\$"), alpha=0.7)
    axes.set(xlabel="success in the simulator, %", ylabel="success as judged, %", aspect="equal")
    return render_png(figure, axes)
