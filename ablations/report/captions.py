"""Table captions, which are short enough for a paper. A caption mentions only the statistics that were computed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ablations.report.comparison import Comparison
from ablations.report.ranking import Leaderboard
from ablations.report.row import Row, get_record, get_setting
from experiments.config.plan import WARP_ROW
from experiments.reporting.sentences import join_phrases
from experiments.reporting.statistics import JackknifeSample
from ioi_lightning.errors import format_list

_REFERENCE_DESCRIPTIONS = {
    "repeat_last_frame": "copies the last history frame",
    WARP_ROW: "moves that frame's robot pixels by forward kinematics",
    "codec": "is the autoencoder's reconstruction",
}
_SINGLE_EPISODE_SENTENCE = "A single test episode gives no confidence interval."


def has_interval(samples: Sequence[JackknifeSample | None]) -> bool:
    """Return whether any of ``samples`` has a confidence interval."""
    return any(sample is not None and math.isfinite(sample.compute_half_width()) for sample in samples)


def format_scores_caption(leaderboard: Leaderboard, metrics: Sequence[str]) -> str:
    """Return the caption of the scores on ``metrics``. The first table also describes the rows."""
    comparison = leaderboard.comparison
    if not comparison.finished_rows:
        return "No run has finished."
    sentences = [*_describe_statistics(leaderboard, metrics), *_describe_clip_subsets(comparison, metrics)]
    if set(metrics) & set(comparison.rollout_metrics):
        sentences.append(describe_rollouts(comparison))
    if comparison.metrics[:1] == list(metrics[:1]):
        sentences += _describe_rows(leaderboard)
    elif leaderboard.primary_ranking:
        sentences.append(f"Arms are ranked by {leaderboard.primary_ranking.header.title}.")
    return " ".join(sentences)


def describe_rollouts(comparison: Comparison) -> str:
    """Return a sentence on the length of the rollouts."""
    chunk_count = comparison.evaluation.rollout_chunks
    data = comparison.data_summary
    length = f" of {data.future} frames" if data else ""
    duration = f", {chunk_count * data.seconds:.1f} s in all" if data and data.seconds else ""
    return f"A rollout has {chunk_count} autoregressive chunks{length}{duration}."


def format_differences_caption(
    pairs: Sequence[tuple[Row, Row]], samples: Sequence[JackknifeSample | None], all_pair_count: int = 0
) -> str:
    """Return the caption of a table of paired differences.

    Args:
        pairs: The two rows behind each row of the table.
        samples: All differences in the table.
        all_pair_count: The number of pairs of arms, if the Bonferroni correction covers all of them. With 0, it covers
            the table's rows.
    """
    seed_counts = [len(row.get_shared_seeds(other)) for row, other in pairs]
    sentences = ["Paired by seed and clip." if max(seed_counts, default=1) > 1 else "Paired by clip."]
    if any(0 < count < max(len(row.seeds), len(other.seeds)) for count, (row, other) in zip(seed_counts, pairs)):
        sentences.append("Each difference uses the seeds that both arms have.")
    if not has_interval(samples):
        sentences.append(_SINGLE_EPISODE_SENTENCE)
    elif all_pair_count > 1:
        sentences.append(
            f"± is a 95% confidence interval, Bonferroni-corrected for all {all_pair_count} pairs of arms."
        )
    else:
        correction = f", Bonferroni-corrected for the {len(pairs)} rows" if len(pairs) > 1 else ""
        sentences.append(f"± is a 95% confidence interval{correction}.")
    if 1 in seed_counts:
        sentences.append("A difference from one seed omits the variance between training runs.")
    return " ".join(sentences)


def _describe_statistics(leaderboard: Leaderboard, metrics: Sequence[str]) -> Iterator[str]:
    comparison = leaderboard.comparison
    rows = comparison.finished_rows
    run = rows[0].first_run
    clips = f"the same {run.result.clips} test clips from {len(set(run.clips.group))} episode(s)"
    if not has_interval([row.get_sample(metric) for row in rows for metric in metrics if row.has_metric(metric)]):
        yield f"Mean over {clips}. {_SINGLE_EPISODE_SENTENCE}"
        return
    seed_counts = sorted({len(row.seeds) for row in comparison.arm_rows})
    seeds = f"{_format_range(seed_counts)} seeds and " if max(seed_counts, default=1) > 1 else ""
    yield f"Mean ± 95% confidence interval over {seeds}{clips}."
    if 1 in seed_counts:
        yield "One seed omits the variance between training runs."
    rankings = [leaderboard.rankings[metric] for metric in metrics]
    if any(has_interval(list(ranking.differences.values())) for ranking in rankings if not ranking.is_tied):
        yield "Tests are paired and Bonferroni-corrected." if len(comparison.arm_rows) > 2 else "Tests are paired."


def _describe_clip_subsets(comparison: Comparison, metrics: Sequence[str]) -> Iterator[str]:
    titles_by_count = defaultdict(list)
    for metric in metrics:
        rows = [row for row in comparison.finished_rows if row.is_per_clip(metric)]
        counts = [int(np.isfinite(row.get_clip_values(metric, row.seeds[0])).sum()) for row in rows]
        if counts and min(counts) < rows[0].first_run.result.clips:
            titles_by_count[_format_range(counts)].append(comparison.get_header(metric).title)
    subsets = [
        f"{count} for {'every metric' if len(titles) == len(metrics) > 1 else join_phrases(titles)}"
        for count, titles in titles_by_count.items()
    ]
    if subsets:
        yield f"The clip count is {'; '.join(subsets)}."


def _describe_rows(leaderboard: Leaderboard) -> Iterator[str]:
    comparison = leaderboard.comparison
    names = {row.arm for row in leaderboard.reference_rows}
    if descriptions := [f"{name} {text}" for name, text in _REFERENCE_DESCRIPTIONS.items() if name in names]:
        yield f"Without training, {join_phrases(descriptions)}."
    if early_stops := [text for row in comparison.arm_rows for text in _describe_early_stops(comparison, row)]:
        yield f"Training stopped early for {format_list(early_stops, len(early_stops))}."
    results = [result for row in comparison.arm_rows for result in row.results]
    if len({result.train_precision or result.precision for result in results}) > 1:
        yield "These runs did not all train in the same precision."


def _describe_early_stops(comparison: Comparison, row: Row) -> Iterator[str]:
    for seed in row.seeds if row.is_trained else ():
        for suffix, run in comparison.get_source_runs(row, seed).items():
            step_count = run.result.train_steps
            max_steps = get_setting(get_record(run), "trainer.max_steps")
            if step_count is not None and max_steps and step_count < max_steps:
                yield f"{comparison.get_label(row)} seed {seed}{suffix} at step {step_count} of {max_steps}"


def _format_range(counts: Sequence[int]) -> str:
    return str(min(counts)) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"
