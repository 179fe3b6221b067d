"""The paper's Experiment 3: compares the success rates of policies in world models and in the simulator."""

import inspect
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np

from experiments.policies.blind_clips import BLIND_DIRECTORY, BlindClipWriter
from experiments.policies.demonstrations import DemonstrationStore
from experiments.policies.loading import load_judge, load_policy
from experiments.policies.reconstruction import reconstruct_videos
from experiments.policies.record import RECORD_FILE, SIMULATOR_NAME, EvaluationRecord
from experiments.policies.report import EXAMPLES_FILE, EvaluationReport
from experiments.policies.trial_runner import TrialRunner
from experiments.reporting.results_directory import claim_results_directory
from experiments.rollouts.dataset_export import open_dataset_writer
from ioi_lightning.config.settings import DataSettings
from ioi_lightning.env.gym import RobotEnv, SimEnv, WorldModelEnv
from ioi_lightning.env.loading import compute_model_digest
from ioi_lightning.env.policy import Policy
from ioi_lightning.errors import InputError, format_list, make_unknown_name_error
from ioi_lightning.media.visualization import encode_gif, tile_side_by_side
from ioi_lightning.models.world_model import WorldModel
from ioi_lightning.plugins.identity import compute_identity
from ioi_lightning.plugins.loader import is_plugin
from ioi_lightning.sim.tasks import EPISODE_STEPS, FPS, TASKS
from ioi_lightning.storage import cache, revisions
from ioi_lightning.storage.manifest import OutputManifest

_DEFAULT_EVALUATION_TASKS = ("push_cube", "press_button", "lift_cube", "place_cube", "stack_cubes")
_MAX_EPISODE_COUNT = 100_000
_TEMP_BLIND_DIRECTORY = ".blind"


@dataclass(frozen=True)
class Protocol:
    """The parameters of a policy evaluation. Each field is a flag of ``ioi evaluate-policy``."""

    policies: Sequence[str] = ("novice", "learner", "adept", "sighted")
    """Names of bundled policies, or paths of Python files that define ``policy``."""
    tasks: Sequence[str] = ()
    """Simulator tasks. The default is the first model's ``data.sim.tasks``, or five tasks if that is empty."""
    rollouts: int = 50
    """The number of episodes per task, policy and environment."""
    first_start: int = 0
    """The seed of the first initial state. The others use consecutive seeds."""
    judge: str | None = None
    """The path of a Python file that defines ``judge``. None selects the bundled success classifier."""
    demonstrations: int = 100
    """The number of expert demonstrations per task for training the bundled policies and judge."""
    blind: bool = False
    """Whether to write anonymized clips and a rating sheet for human raters."""

    def __post_init__(self) -> None:
        for task in self.tasks:
            if task not in TASKS:
                raise make_unknown_name_error("task", task, TASKS, "--tasks")
        if not self.policies:
            raise InputError("--policies is empty. Pass at least one policy.")
        for flag, count in (("--rollouts", self.rollouts), ("--demonstrations", self.demonstrations)):
            if not 1 <= count <= _MAX_EPISODE_COUNT:
                raise InputError(f"{flag} is {count}. It must be between 1 and {_MAX_EPISODE_COUNT}.")


def evaluate_policies(
    models: Sequence[WorldModel],
    protocol: Protocol | None = None,
    out: str | Path | None = None,
    lerobot: str | Path | None = None,
) -> EvaluationReport:
    """Run each policy in the simulator and in each model, and write the report. An interrupted call resumes.

    Args:
        models: World models that were trained on the built-in simulator, with the same image size and appearance.
        protocol: The policies, tasks and episode counts. The default is ``Protocol()``.
        out: The output directory. The default is ``runs/policy``, with a numeric suffix if that is in use.
        lerobot: A new directory in which to write the generated episodes as a LeRobot dataset. Requires one model.

    Returns:
        The report, with its output ``directory`` and the outcome of each episode in ``trials``.
    """
    protocol = protocol or Protocol()
    _check_models(models)
    if lerobot and len(models) > 1:
        raise InputError("--lerobot exports the rollouts of one model. Pass one checkpoint.")
    data = models[0].data
    store = DemonstrationStore(data, protocol.demonstrations)
    policies = _load_policies(protocol.policies, store)
    _check_fixed_camera(models[0], policies)
    judge = load_judge(protocol.judge, store)
    request_digest = _compute_request_digest(models, protocol)
    outputs = _claim_output_directory(out, request_digest)

    # Environment names are column headers of the success table, beside "task" and "policy".
    model_names = _make_unique([_get_scheme_name(model) for model in models], [SIMULATOR_NAME, "task", "policy"])
    environments: dict[str, RobotEnv] = {SIMULATOR_NAME: SimEnv(data, EPISODE_STEPS)}
    environments |= {name: WorldModelEnv(model, EPISODE_STEPS) for name, model in zip(model_names, models)}
    runner = TrialRunner(
        environments,
        policies,
        judge,
        reconstruct_videos=partial(reconstruct_videos, models[0]),
        resume_directory=outputs.directory / f".unfinished-{request_digest}",
        keep_all_videos=protocol.blind or bool(lerobot),
    )
    tasks = list(dict.fromkeys(protocol.tasks or data.sim.tasks or _DEFAULT_EVALUATION_TASKS))
    seeds = range(protocol.first_start, protocol.first_start + protocol.rollouts)
    clip_writer = BlindClipWriter(outputs.directory / _TEMP_BLIND_DIRECTORY)
    shutil.rmtree(clip_writer.directory, ignore_errors=True)

    trials = []
    example_videos: dict[str, dict[str, np.ndarray]] = {name: {} for name in environments}
    with open_dataset_writer(lerobot, outputs.directory, models[0], FPS) as dataset_writer:
        for trial, instruction, video, joints in runner.run_trials(tasks, seeds):
            trials.append(trial)
            if video is None:
                continue
            if protocol.blind:
                trials[-1] = trial.replace(clip=clip_writer.write_clip(video, instruction))
            if trial.start == seeds[0]:
                example_videos[trial.world][trial.task] = video.copy()
            if dataset_writer and trial.world != SIMULATOR_NAME:
                with dataset_writer.record_episode(instruction, joints, trial.judged) as write_frames:
                    write_frames(video)

    record = EvaluationRecord(
        checkpoints={name: model.components.checkpoint_path for name, model in zip(model_names, models)},
        sample_steps=[model.settings.sample_steps for model in models],
        judge=protocol.judge,
        demonstrations=protocol.demonstrations,
        steps=EPISODE_STEPS,
        trials=trials,
        request=request_digest,
    )
    outputs.write(RECORD_FILE, record.to_json())
    if protocol.blind:
        clip_writer.write_sheet()
        clip_writer.directory.rename(outputs.directory / BLIND_DIRECTORY)
    example_frames = tile_side_by_side({name: list(videos.values()) for name, videos in example_videos.items()})
    outputs.write(EXAMPLES_FILE, encode_gif(example_frames, FPS))
    report = EvaluationReport(outputs.directory)
    report.write_files()
    shutil.rmtree(runner.resume_directory)
    return report


def _check_models(models: Sequence[WorldModel]) -> None:
    """Raise ``InputError`` unless one simulator can serve as the reference for all ``models``."""

    def get_render_settings(data: DataSettings) -> object:
        return data.size, data.sim.appearance, data.render.max_faces

    for model in models:
        path = model.components.checkpoint_path
        if not model.data.is_simulated:
            raise InputError(
                f"{path} was trained on {model.data.name}, so the built-in simulator is not a valid reference for it. "
                "Run policies in it with WorldModelEnv."
            )
        if get_render_settings(model.data) != get_render_settings(models[0].data):
            raise InputError(
                f"{path} and {models[0].components.checkpoint_path} differ in data.size, data.render.max_faces or "
                "the appearance settings in data.sim. Evaluate them separately."
            )


def _load_policies(names: Sequence[str], store: DemonstrationStore) -> dict[str, Policy]:
    """Return the policies by their labels in the report."""
    unique_names = list(dict.fromkeys(names))
    labels = _make_unique([Path(name).stem for name in unique_names])
    return {label: load_policy(name, store) for label, name in zip(labels, unique_names)}


def _check_fixed_camera(model: WorldModel, policies: Mapping[str, Policy]) -> None:
    fixed_camera_policies = [name for name, policy in policies.items() if policy.needs_fixed_camera]
    if fixed_camera_policies and model.data.sim.moving_camera:
        raise InputError(
            f"{model.components.checkpoint_path} was trained with data.sim.moving_camera, but these policies need a "
            f"fixed camera: {format_list(fixed_camera_policies)}. Pass other --policies, or another model."
        )


def _compute_request_digest(models: Sequence[WorldModel], protocol: Protocol) -> str:
    plugin_paths = [Path(name) for name in (*protocol.policies, protocol.judge) if name and is_plugin(name)]
    code_identity = revisions.SIMULATOR, revisions.POLICIES, [compute_identity(path) for path in plugin_paths]
    return cache.compute_digest([compute_model_digest(model) for model in models], asdict(protocol), code_identity)


def _claim_output_directory(out: str | Path | None, request_digest: str) -> OutputManifest:
    def can_overwrite(directory: Path) -> bool:
        record = EvaluationRecord.read_if_present(directory / RECORD_FILE)
        if record is None:
            return False
        # Clip names are random, so overwriting the record would make existing rating sheets unusable.
        if record.is_blind and out:
            raise InputError(
                f"{directory} contains the mapping from blind clips to trials, which would be overwritten. "
                "Pass another --out."
            )
        return record.request == request_digest and not record.is_blind

    return claim_results_directory(out, "runs/policy", can_overwrite)


def _get_scheme_name(model: WorldModel) -> str:
    return model.components.config.conditioner or Path(inspect.getfile(type(model.conditioner))).stem


def _make_unique(names: Sequence[str], reserved_names: Sequence[str] = ()) -> list[str]:
    """Append its 1-based position to each name that is repeated or reserved."""
    all_names = [*names, *reserved_names]
    return [f"{name} ({position})" if all_names.count(name) > 1 else name for position, name in enumerate(names, 1)]
