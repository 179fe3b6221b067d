"""Runs each policy in closed loop, from the same initial states, in the simulator and in each world model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from experiments.policies.record import Trial
from ioi_lightning.env.gym import Judge, RobotEnv, run_judge
from ioi_lightning.env.policy import Policy
from ioi_lightning.errors import InputError
from ioi_lightning.runtime import progress
from ioi_lightning.storage import cache
from ioi_lightning.storage.atomic import atomic_write

_MAX_PIXELS_PER_BATCH = 25 * 64 * 64
_TRIAL_LIST_ADAPTER = TypeAdapter(list[Trial])


class TrialEpisode(NamedTuple):
    """A trial with its instruction, its video (T, H, W, 3) if that was kept, and its joint values (T, J)."""

    trial: Trial
    instruction: str
    video: np.ndarray | None
    joints: np.ndarray


class _TrialBatch(NamedTuple):
    trials: list[Trial]
    instruction: str
    videos: np.ndarray
    joints: np.ndarray


@dataclass(frozen=True)
class TrialRunner:
    """Runs all combinations of task, policy, environment and seed, in resumable batches."""

    environments: Mapping[str, RobotEnv]
    policies: Mapping[str, Policy]
    judge: Judge
    """Labels the videos of all environments, so the simulator's videos measure its accuracy."""
    reconstruct_videos: Callable[[np.ndarray], np.ndarray]
    """Passes the simulator's videos through a model's autoencoder."""
    resume_directory: Path
    """Stores each finished batch, which a later run loads instead of repeating it."""
    keep_all_videos: bool
    """If False, only the first video of each batch is stored and yielded."""

    def run_trials(self, tasks: Sequence[str], seeds: range) -> Iterator[TrialEpisode]:
        """Yield the trials ordered by task, policy, environment and seed."""
        completed_count = 0
        total_count = len(self.environments) * len(self.policies) * len(tasks) * len(seeds)
        for task, policy_name, env_name in product(tasks, self.policies, self.environments):
            height, width = self.environments[env_name].vector_env.backend.data.size
            batch_size = max(1, _MAX_PIXELS_PER_BATCH // (height * width)) if self.policies[policy_name].batched else 1
            for offset in range(0, len(seeds), batch_size):
                batch = self._load_or_run_batch(env_name, policy_name, task, seeds[offset : offset + batch_size])
                for trial, video, joints in zip_longest(batch.trials, batch.videos, batch.joints):
                    yield TrialEpisode(trial, batch.instruction, video, joints)
                completed_count += len(batch.trials)
                progress.report_progress("running policies", completed_count, total_count)

    def _load_or_run_batch(self, env_name: str, policy_name: str, task: str, seeds: range) -> _TrialBatch:
        key = cache.compute_digest(env_name, policy_name, task, list(seeds), self.keep_all_videos)
        path = self.resume_directory / key
        with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
            metadata = file.metadata()
            trials = _TRIAL_LIST_ADAPTER.validate_json(metadata["trials"])
            return _TrialBatch(trials, metadata["instruction"], file.get_tensor("videos"), file.get_tensor("joints"))
        batch = self._run_batch(env_name, policy_name, task, seeds)
        metadata = {"trials": _TRIAL_LIST_ADAPTER.dump_json(batch.trials).decode(), "instruction": batch.instruction}
        with atomic_write(path) as temp_path:
            temp_path.write_bytes(safetensors.numpy.save({"videos": batch.videos, "joints": batch.joints}, metadata))
        return batch

    def _run_batch(self, env_name: str, policy_name: str, task: str, seeds: range) -> _TrialBatch:
        env = self.environments[env_name].batched(len(seeds), record=True)
        env.reset(seed=seeds, options={"task": task})
        self.policies[policy_name].drive(env)
        if not env.has_ended:
            raise InputError(
                f"The policy {policy_name} stopped after {env.elapsed_steps} steps. "
                f"Its drive() must run all {env.max_steps} steps."
            )
        videos = env.video
        labels = run_judge(self.judge, videos, task).tolist()
        trials = [
            Trial(world=env_name, policy=policy_name, task=task, start=seed, judged=label, true=None)
            for seed, label in zip(seeds, labels)
        ]
        if env.success is not None:
            decoded_labels = run_judge(self.judge, self.reconstruct_videos(videos), task).tolist()
            trials = [
                trial.replace(true=success, judged_decoded=decoded_label)
                for trial, success, decoded_label in zip(trials, env.success.tolist(), decoded_labels)
            ]
        return _TrialBatch(trials, env.instructions[0], videos if self.keep_all_videos else videos[:1], env.joints)
