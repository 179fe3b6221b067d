"""List the runs of studies with their estimated memory, time and disk usage, without running them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch

from ablations.console import console, error_console, print_table
from ablations.grid import plan_studies
from ablations.labels import find_constant_axes, format_label
from ablations.output_directory import OutputDirectory
from ablations.study import StudyOverrides
from experiments.config import hardware
from experiments.config.budgets import compute_stable_id, get_stable_steps, remove_budget, replace_budget
from experiments.config.plan import Plan, Stage
from experiments.estimation import cost, memory
from experiments.estimation.flops import Flops
from experiments.estimation.meta_model import build_rest_pose_controls, estimate_clip_flops
from experiments.estimation.timing import measure_speed
from experiments.estimation.workload import StepConfig, Workload
from experiments.runs.directory import RunDirectory
from experiments.runs.planner import Planner
from experiments.runs.stable_phase import list_shorter_runs
from experiments.stages import STAGES
from experiments.stages.model import ConditionerFitting
from ioi_lightning.config.settings import RenderSettings
from ioi_lightning.errors import format_list
from ioi_lightning.runtime.devices import get_memory_bytes
from ioi_lightning.storage import cache

_H100_BYTES = 80e9
_HEADER = ("run", "seed", "state", "frozen", "trainable", "tokens", "memory GB", "recomputes", "hours", "disk GB")
_TRAINED_STATES = ("done", "to score")


class RunEstimate(NamedTuple):
    """The resources that one run needs."""

    workload: Workload
    flops: Flops
    step: StepConfig
    speed: cost.SecondsPerClip
    capacity_bytes: float
    """The memory of one device."""
    hint: str | None
    """The settings that would reduce memory enough, if the run exceeds ``capacity_bytes``."""
    is_measured: bool
    """Whether ``speed`` was timed on this machine."""


class _RunRow(NamedTuple):
    name: str
    plan: Plan
    state: str
    estimate: RunEstimate
    shared_steps: int = 0
    """The steps that the run takes over from a smaller budget."""

    @property
    def own_fraction(self) -> float:
        return 1 - self.shared_steps / self.plan.config.trainer.max_steps

    @property
    def needs_training(self) -> bool:
        return self.plan.is_trainable and self.state not in _TRAINED_STATES

    @property
    def remaining_hours(self) -> float:
        if self.state == "done":
            return 0
        scoring_hours = cost.estimate_run_hours(self.plan, self.estimate.speed, False)
        total_hours = cost.estimate_run_hours(self.plan, self.estimate.speed, self.needs_training)
        return scoring_hours + self.own_fraction * (total_hours - scoring_hours)

    @property
    def disk_bytes(self) -> int:
        return cost.estimate_run_directory_bytes(self.plan, self.estimate.workload)

    def format_cells(self) -> list[str]:
        workload = self.estimate.workload
        step = self.estimate.step
        return [
            self.name,
            str(self.plan.config.seed),
            self.state,
            f"{workload.frozen_params:,}",
            f"{workload.trainable_params:,}",
            f"{workload.token_count:,}",
            f"{workload.estimate_memory_bytes(step) / 1e9:.1f}",
            "yes" if step.gradient_checkpointing and self.plan.is_trainable else "no",
            f"{self.remaining_hours:,.2f}",
            f"{self.disk_bytes / 1e9:.2f}",
        ]


class _PendingStage(NamedTuple):
    stage: Stage
    estimate: RunEstimate
    fraction: float
    """The fraction of the stage that is not shared with a smaller budget."""

    @property
    def flops(self) -> float:
        return self.fraction * (self.stage.estimate_flops(self.estimate.flops.total) or 0)

    @property
    def seconds(self) -> float:
        return self.fraction * (self.stage.clip_count or 0) * self.estimate.speed.training


def estimate_run(plan: Plan, gpu_bytes: float | None = None, timed_steps: int = 0) -> RunEstimate:
    """Estimate the memory and the speed of a run.

    Args:
        plan: The run.
        gpu_bytes: The memory of one device. Defaults to this machine's, or to an H100's if the run needs a GPU and
            this machine has none.
        timed_steps: The number of training steps to time on this machine. With 0, the speed is derived from FLOPs.
    """
    config = plan.config
    uses_gpu = config.trainer.accelerator == "cuda" or bool(gpu_bytes)
    if uses_gpu and not torch.cuda.is_available() and not timed_steps:
        capacity_bytes = gpu_bytes or _H100_BYTES
        use_bfloat16 = config.trainer.precision != "32-true"
    else:
        capacity_bytes = gpu_bytes or get_memory_bytes(hardware.resolve_device(config.trainer))
        use_bfloat16 = hardware.uses_bfloat16(config.trainer)
    workload = Workload.from_plan(plan)
    flops = estimate_clip_flops(plan)
    step = memory.build_step_config(config, use_bfloat16)
    step = memory.resolve_gradient_checkpointing(workload, step, config.model.gradient_checkpointing, capacity_bytes)
    hint = memory.get_memory_hint(workload, step, capacity_bytes) if plan.is_trainable else None
    is_sharded = step.use_fsdp and step.world_size > 1
    is_measured = bool(timed_steps) and not hint and not is_sharded
    if is_measured:
        error_console.print(f"Timing {Path(config.scheme).stem}.")
        speed = measure_speed(plan, step, timed_steps)
    else:
        speed = cost.estimate_speed(plan, flops, step)
    return RunEstimate(workload, flops, step, speed, capacity_bytes, hint, is_measured)


def print_dry_run(
    studies: Sequence[str],
    out: str | Path,
    overrides: StudyOverrides,
    gpu_bytes: float | None = None,
    timed_steps: int = 0,
) -> None:
    """Print the state and the estimated cost of each run of ``studies`` in the output directory ``out``.

    Weights are downloaded only if ``timed_steps`` > 0. See ``estimate_run`` for the last two parameters.
    """
    output_directory = OutputDirectory(out)
    runs = output_directory.find_runs()
    training_runs = output_directory.find_training_runs()
    planner = Planner(output_directory.read_split_manifests(), allow_download=bool(timed_steps))
    rows_by_id: dict[str, _RunRow] = {}
    first_run_ids: dict[str, str] = {}
    estimates: dict[str, RunEstimate] = {}
    pending_plans: dict[str, list[Plan]] = defaultdict(list)
    for grid, cells in plan_studies(studies, overrides, planner):
        cells_by_id = {cell.plan.id: cell for cell in cells if not cell.plan.is_reference}
        for run_id, cell in cells_by_id.items():
            plan = cell.plan
            estimate_id = remove_budget(plan).variant_id
            if estimate_id not in estimates:
                estimates[estimate_id] = estimate_run(plan, gpu_bytes, timed_steps)
            axes = find_constant_axes([other.axes for other in cells if other.plan.id == run_id])
            state = _get_state(runs.get(run_id), training_runs.get(plan.weights_id))
            # Of the runs that share weights, only the first trains.
            if first_run_ids.setdefault(plan.weights_id, run_id) != run_id and state in ("to do", "started"):
                state = "to score"
            shared_steps = _count_shared_steps(plan, training_runs.values(), pending_plans[compute_stable_id(plan)])
            row = _RunRow(format_label(cell.arm, axes), plan, state, estimates[estimate_id], shared_steps)
            rows_by_id[run_id] = row
            if row.needs_training:
                pending_plans[compute_stable_id(plan)].append(plan)
        print_table(grid.name, _HEADER, [rows_by_id[run_id].format_cells() for run_id in cells_by_id])
    rows = list(rows_by_id.values())
    stages = _list_pending_stages(rows)
    _print_stages(stages)
    _print_totals(rows, stages)
    _print_memory_hints([row for row in rows if row.needs_training])
    done_count = sum(row.state == "done" for row in rows)
    console.print(f"\n{len(rows)} runs, {done_count} done. Nothing was run.")


def _get_state(run: RunDirectory | None, training_run: RunDirectory | None) -> str:
    if run and run.status != "unfinished":
        return run.status
    if training_run and training_run.is_trained:
        return "to score"
    return "started" if training_run and training_run.checkpoint_path.exists() else "to do"


def _count_shared_steps(plan: Plan, runs: Iterable[RunDirectory], pending_plans: Iterable[Plan]) -> int:
    """Return the steps of the latest stable checkpoint that ``runs`` have, or that ``pending_plans`` will write."""
    stored_runs = [run for run in list_shorter_runs(plan, runs) if run.stable_checkpoint_path.exists()]
    budgets = [run.record.config["trainer"]["max_steps"] for run in stored_runs if run.record]
    budgets += [other.config.trainer.max_steps for other in pending_plans]
    smaller_budgets = [budget for budget in budgets if budget < plan.config.trainer.max_steps]
    return get_stable_steps(replace_budget(plan, max(smaller_budgets))) if smaller_budgets else 0


def _select_track_readers(rows: Sequence[_RunRow]) -> list[_RunRow]:
    """Return one row for each distinct video track that is encoded: the camera's, and each control's."""
    readers = {}
    for row in rows:
        data_settings = row.plan.config.data.replace(render=RenderSettings(), batch_size=1)
        clips_key = cache.compute_digest(data_settings.to_dict(), row.plan.unadapted_backbone_id)
        for track_name in ("", *build_rest_pose_controls(row.plan).video_names):
            readers[clips_key, track_name] = row
    return list(readers.values())


def _list_pending_stages(rows: Sequence[_RunRow]) -> list[_PendingStage]:
    """Return the stages of the untrained runs, in execution order. A shared stage has its fastest arm's estimate."""
    stages: dict[tuple[str, int | None], _PendingStage] = {}
    for row in sorted(rows, key=lambda row: row.estimate.speed.training or math.inf):
        for stage in row.plan.stages:
            if row.state not in _TRAINED_STATES and stage.clip_count != 0:
                seed = row.plan.config.seed if stage.output == "model" else None
                fraction = row.own_fraction if isinstance(stage, ConditionerFitting) else 1
                stages.setdefault((stage.id, seed), _PendingStage(stage, row.estimate, fraction))
    return sorted(stages.values(), key=lambda pending: STAGES.index(type(pending.stage)))


def _print_stages(stages: Sequence[_PendingStage]) -> None:
    table = []
    for name, members in groupby(stages, key=lambda pending: pending.stage.name):
        group = list(members)
        flops = sum(pending.flops for pending in group)
        hours = sum(pending.seconds for pending in group) / 3600
        totals = [f"{flops:.1e}", f"{hours:,.2f}"] if flops else ["not estimated"] * 2
        table.append([name, str(len(group)), *totals])
    if table:
        print_table("Training stages, unless cached", ("stage", "count", "FLOPs", "hours"), table)


def _print_totals(rows: Sequence[_RunRow], stages: Sequence[_PendingStage]) -> None:
    variants = list({row.plan.variant_id: row for row in rows}.values())
    track_readers = _select_track_readers(variants)
    encoding_seconds = sum(cost.count_encoded_clips(row.plan) * row.estimate.speed.encoding for row in track_readers)
    backbone_seconds = sum(pending.seconds for pending in stages if pending.stage.output != "model")
    run_hours = sum(row.remaining_hours for row in rows)
    console.print(
        f"\nHours: {run_hours:,.2f} for the remaining runs, summed over their devices, and "
        f"{(encoding_seconds + backbone_seconds) / 3600:,.2f} to prepare clips and the backbone, unless cached."
    )
    unestimated = dict.fromkeys(pending.stage.name for pending in stages if pending.stage.clip_count is None)
    excluded = ", ".join([*unestimated, "reading episodes", "compilation", "the metrics' networks"])
    console.print(f"{_describe_speed_source(variants)} Not included: {excluded}.")

    plans_by_source = {id(row.plan.clip_index.source): row.plan for row in variants}
    cache_bytes = sum(map(cost.estimate_frame_bytes, plans_by_source.values()))
    cache_bytes += sum(cost.estimate_latent_bytes(row.plan) for row in track_readers)
    run_bytes = sum({row.plan.weights_id: row.disk_bytes for row in rows}.values())
    console.print(
        f"Disk: {run_bytes / 1e9:,.2f} GB for the runs, and {cache_bytes / 1e9:,.2f} GB in {cache.get_root()}."
    )


def _describe_speed_source(rows: Sequence[_RunRow]) -> str:
    untimed = [row for row in rows if not row.estimate.is_measured]
    profiles = format_list(dict.fromkeys(cost.get_hardware_profile(row.plan).name for row in untimed))
    if len(untimed) == len(rows):
        return f"The times are estimates for {profiles}; --time-steps measures this machine."
    text = "The times are extrapolated from steps that were timed on one device of this machine."
    if untimed:
        text += f" The times of {format_list([row.name for row in untimed])} are estimates for {profiles}."
    return text


def _print_memory_hints(rows: Sequence[_RunRow]) -> None:
    for capacity_bytes in {row.estimate.capacity_bytes for row in rows}:
        console.print(f"Memory is estimated per device, assuming {capacity_bytes / 1e9:.0f} GB. See --gpu-memory.")
    hints = {row.name: row.estimate.hint for row in rows if row.estimate.hint}
    for name, hint in hints.items():
        console.print(f"{name} does not fit. {hint}")
