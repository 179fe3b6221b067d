"""The three pre-training stages of the small backbone, and the quality of the bundled one."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from experiments.config import bundle, load_preset
from experiments.pretraining.autoencoder import PatchSampler
from experiments.pretraining.task import TrainingTask, run_training_task
from experiments.runs.planner import Planner
from experiments.runs.preparation import prepare_run
from experiments.stages.backbone import build_backbone
from ioi_lightning.backbone.source import BackboneSource
from ioi_lightning.data.tracks import Track
from ioi_lightning.runtime import progress
from tests.helpers import FAST_SETTINGS, make_smoke_plan
from tests.tiny_dataset import TINY

pytestmark = pytest.mark.slow

TRAINED_AUTOENCODER_SETTINGS = {
    "backbone.small.codec_steps": 100,
    "backbone.small.codec_channels": 64,
    "backbone.small.codec_width": 32,
    "backbone.small.restorer_steps": 30,
    "backbone.small.restorer_width": 8,
}
STEP_COUNT_KEYS = ("backbone.small.codec_steps", "backbone.small.steps", "backbone.small.restorer_steps")


def make_cpu_plan(overrides):
    return Planner()(load_preset("cpu").apply_overrides(FAST_SETTINGS | {"scheme": "none"} | overrides))


def load_test_clips(plan):
    track = Track(plan.clip_index)
    rows = plan.clip_index.get_clips("test").table
    return torch.stack([torch.from_numpy(track.compute_clip(*row)) for row in rows])


def compute_reconstruction_error(autoencoder, clips):
    """Return the mean absolute error of the future frames, on a scale of 0 to 255."""
    frames = autoencoder.decode_future(autoencoder.encode(clips), clips[:, :1])
    return float((frames.float() - clips[:, 1:]).abs().mean())


def compute_chroma_error(autoencoder, patches):
    errors = autoencoder.decode_patches(autoencoder.encode_patches(patches)) - patches
    return errors.view(-1, 3).var(1).mean()


def test_refiner_and_patch_networks_reduce_the_error_on_test_clips():
    plan = make_smoke_plan("none", TRAINED_AUTOENCODER_SETTINGS)
    clips = load_test_clips(plan)
    autoencoder = build_backbone(plan).load_autoencoder()
    error_with_refiner = compute_reconstruction_error(autoencoder, clips)
    autoencoder.refiner = None
    assert error_with_refiner < 0.95 * compute_reconstruction_error(autoencoder, clips)

    sampler = PatchSampler(list(clips), autoencoder.temporal_stride, autoencoder.spatial_stride)
    patches = sampler.sample(2000, torch.Generator().manual_seed(0))
    error_with_networks = compute_chroma_error(autoencoder, patches)
    autoencoder.networks = None
    assert error_with_networks < 0.95 * compute_chroma_error(autoencoder, patches)


def test_pretraining_reads_only_training_episodes(monkeypatch, tmp_path):
    monkeypatch.setenv("IOI_CACHE", str(tmp_path))
    overrides = TRAINED_AUTOENCODER_SETTINGS | dict.fromkeys(STEP_COUNT_KEYS, 2) | {"data.sim.episodes": 6}
    plan = Planner()(make_smoke_plan("none", overrides).config)
    read_episode = plan.clip_index.source.read_episode
    read_indices = set()

    def record_read(index):
        read_indices.add(index)
        return read_episode(index)

    monkeypatch.setattr(plan.clip_index.source, "read_episode", record_read)
    build_backbone(plan)
    assert read_indices == {segment.episode for segment in plan.clip_index.segments["train"]}


def test_interrupted_task_resumes_to_identical_weights(monkeypatch, tmp_path):
    monkeypatch.setattr("experiments.pretraining.task._CHECKPOINT_INTERVAL_STEPS", 3)

    def train_network(directory, failing_step=None):
        torch.manual_seed(0)
        network = torch.nn.Linear(4, 4)
        steps = []

        def compute_loss(generator):
            steps.append(generator.initial_seed())
            if steps[-1] == failing_step:
                raise OSError
            return network(torch.randn(5, 4, generator=generator)).square().mean()

        task = TrainingTask("training", network, compute_loss, step_count=8, lr=0.1)
        run_training_task(task, make_smoke_plan().config.trainer, directory)
        return network.weight, steps

    with pytest.raises(OSError):
        train_network(tmp_path / "interrupted", failing_step=5)
    resumed_weight, resumed_steps = train_network(tmp_path / "interrupted")
    expected_weight, _ = train_network(tmp_path / "uninterrupted")
    assert resumed_steps == [3, 4, 5, 6, 7]
    assert torch.equal(resumed_weight, expected_weight)


def test_patch_sampler_oversamples_color_changes():
    clip = torch.full((5, 64, 64, 3), 100, dtype=torch.uint8)
    clip[1:, 18:22, 42:46] = torch.tensor([255, 0, 0], dtype=torch.uint8)
    patches = PatchSampler([clip], temporal_stride=4, patch_size=8).sample(500, torch.Generator().manual_seed(0))
    assert patches.shape == (500, 768)

    # The red square's cell has the maximum weight of 2, and each of the other 63 cells has the weight 0.03.
    red_fraction = (patches.amax(1) == 1).float().mean().item()
    assert red_fraction == pytest.approx(2 / (2 + 63 * 0.03), abs=0.08)


def test_pretrain_command_writes_a_backbone_for_other_runs(workspace_directory, run_cli, run_cli_expect_error):
    run_cli("pretrain", *TINY, "--out", "backbone", "--set", "backbone.small.restorer_steps=2")
    assert BackboneSource("backbone").load_autoencoder().refiner is not None
    run_cli("fit", *TINY, "--backbone.pretrained", "backbone", "--scheme", "adaln", "--out", "run")
    assert BackboneSource("run/model/backbone").fingerprint == BackboneSource("backbone").fingerprint
    assert "backbone exists" in run_cli_expect_error("pretrain", *TINY, "--out", "backbone")


def test_cpu_preset_trains_no_backbone():
    plan = make_cpu_plan({"data.sim.episodes": 16})
    labels = set()
    with progress.capture_progress(lambda label, *_: labels.add(label)):
        backbone, _ = prepare_run(plan)
    assert backbone.directory == bundle.BUNDLED_BACKBONE_DIRECTORY
    assert labels <= {"preparing episodes"}


def test_bundled_autoencoder_reconstructs_static_and_moving_clips():
    clips = load_test_clips(make_cpu_plan({"data.sim.episodes": 16}))
    autoencoder = bundle.load_bundled_backbone().load_autoencoder()
    static_clips = clips[:, :1].expand_as(clips)
    assert compute_reconstruction_error(autoencoder, static_clips) < 0.5

    copy_last_frame_error = (clips[:, :1].float() - clips[:, 1:]).abs().mean()
    assert compute_reconstruction_error(autoencoder, clips) < 0.5 * copy_last_frame_error


def test_finetuning_starts_from_the_bundled_weights(workspace_directory):
    plan = make_cpu_plan(dict.fromkeys(STEP_COUNT_KEYS, 1) | {"data.path": "data", "data.size": 16})
    finetuned_backbone = build_backbone(plan)
    for load_component in (BackboneSource.load_transformer, BackboneSource.load_autoencoder):
        finetuned = parameters_to_vector(load_component(finetuned_backbone).parameters())
        initial = parameters_to_vector(load_component(bundle.load_bundled_backbone()).parameters())
        assert 0 < (finetuned - initial).norm() < 0.02 * initial.norm()
