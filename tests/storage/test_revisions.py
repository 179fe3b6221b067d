"""Each stage, on one small fixed input, must give the numbers that are its revision.

If a change is meant, copy the numbers that the failure shows into ``storage/revisions.py``.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from experiments.config import RunConfig, flatten_config, load_preset
from experiments.policies.color_policy import ColorFeaturePolicy
from experiments.policies.demonstrations import DemonstrationStore
from experiments.policies.keypoint_policy import KeypointPolicy
from experiments.policies.success_classifier import SuccessClassifier
from experiments.runs.directory import RunDirectory
from experiments.runs.planner import Planner
from experiments.runs.run import Run
from experiments.stages.backbone import build_backbone
from ioi_lightning import SimEnv
from ioi_lightning.calibration.viewpoint import Viewpoint, refine_viewpoint
from ioi_lightning.config.settings import DataSettings, SimSettings
from ioi_lightning.controls.rig import Rig
from ioi_lightning.data.caches.rig_fitting import fit_rig
from ioi_lightning.data.contact_sampling import detect_contact_clips
from ioi_lightning.data.motion_filter import detect_moving_clips
from ioi_lightning.data.sources import open_sources
from ioi_lightning.render.camera import ORTHOGRAPHIC_VIEWS
from ioi_lightning.render.renderer import Renderer
from ioi_lightning.robot.embodiment import Embodiment
from ioi_lightning.sim.simulated_source import SimulatedSource
from ioi_lightning.sim.tasks import TASKS
from ioi_lightning.storage import revisions
from tests.helpers import get_training_batch, make_smoke_plan
from tests.tiny_dataset import URDF, generate_angles, write_preset


def project_values(values):
    """Return the mean plus a fixed random projection of ``values``, which responds to a change in any of them."""
    flat = np.asarray(values, float).ravel()
    weights = np.random.RandomState(0).standard_normal(flat.size)  # NumPy never changes this stream
    return flat.mean() + weights @ flat / np.sqrt(flat.size)


def check_revision(revision, arrays, tolerance):
    """Compare the projections of ``arrays`` with ``revision``. ``tolerance`` allows for other CPUs and libraries."""
    actual = tuple(round(float(project_values(item)), 4) for item in arrays)
    assert actual == pytest.approx(revision, abs=tolerance), f"The stage now gives {actual}."


def compute_signed_eigh(matrix, eigh=torch.linalg.eigh):
    """Fix the signs of the eigenvectors, which differ between LAPACK builds."""
    values, vectors = eigh(matrix)
    return values, vectors * (torch.arange(len(vectors)).double().cos() @ vectors).sign()


@pytest.fixture(scope="module")
def lossless_dataset(tmp_path_factory):
    """Write eight episodes as PNG sequences, so that no video encoder affects the results."""
    directory = tmp_path_factory.mktemp("lossless")
    rows, columns = np.mgrid[:30, :44]
    for number in range(8):
        (directory / f"take{number}").mkdir()
        for frame in range(13):
            waves = [np.sin(rows / (2 + colour) + columns * (number - 4) / 9 + frame / 2) for colour in range(3)]
            pixels = (127 + 120 * np.stack(waves, -1)).astype(np.uint8)
            Image.fromarray(pixels).save(directory / f"take{number}/{frame:02}.png")
        np.savetxt(
            directory / f"take{number}.csv", np.degrees(generate_angles(number)), fmt="%.3f", header="turn", comments=""
        )
    (directory / "arm.urdf").write_text(URDF)
    (directory / "ioi.yaml").write_text("robot: arm.urdf\nactions: [{joints: turn, units: degrees}]\n")
    return directory


@pytest.fixture(scope="module")
def run(lossless_dataset, tmp_path_factory):
    """Train a run with a split by time, which does not depend on the digests that contain the revisions."""
    directory = tmp_path_factory.mktemp("revisions")
    changes = {"data.path": str(lossless_dataset), "data.future": 1, "data.clip_stride": 1, "data.split.by_time": True}
    changes |= {"backbone.small.codec_frames": 1, "backbone.small.steps": 8, "trainer.max_steps": 8}
    changes |= {"scheme": "adaln", "model.history_noise": 0.2, "model.ema_decay": 0.5, "data.memory": 1}
    plan = Planner()(load_preset(str(write_preset(directory))).apply_overrides(changes))
    split = plan.clip_index.split_manifest
    plan = Planner()(plan.config, split.replace(members=tuple(sorted(split.members, key=lambda member: member.name))))
    RunDirectory(directory / "run").initialize(plan, "adaln")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.linalg, "eigh", compute_signed_eigh)
        trained_run = Run(plan, directory / "run")
    trained_run.fit()
    return trained_run


def test_recordings(lossless_dataset):
    settings = DataSettings(path=str(lossless_dataset), size=(16, 24), frame_stride=2)
    episodes = [open_sources(item).read_episode(1) for item in (settings, settings.replace(crop=(0.1, 0.2, 0.8, 1)))]
    check_revision(
        revisions.RECORDINGS,
        [*(np.stack(list(episode.frames)) / 255 for episode in episodes), episodes[0].joints],
        0.002,
    )


def test_simulator():
    source = SimulatedSource(SimSettings(), (32, 32), 1500)
    episodes = [source.read_episode(index) for index in range(len(TASKS))]
    arrays = [[episode.frames / 255 for episode in episodes], [episode.joints for episode in episodes]]
    check_revision(revisions.SIMULATOR, [*arrays, np.concatenate([episode.objects[-1] for episode in episodes])], 0.004)


def test_appearance():
    source = SimulatedSource(SimSettings(textured=True), (32, 32), 1500)
    check_revision(revisions.APPEARANCE, [[source.read_episode(index).frames / 255 for index in range(4)]], 0.004)


def test_rendering(panda):
    embodiment = Embodiment(panda, panda.joint_names, {})
    joints = panda.limits[:, 0] + np.outer([0.3, 0.5, 0.6], np.ptp(panda.limits, axis=1))
    rig = Rig.from_joints(embodiment, joints)
    views = [rig.view(name, joints, (64, 64), Renderer()) / 255 for name in ORTHOGRAPHIC_VIEWS]
    check_revision(revisions.RENDERING, [rig.workspace, *views], 0.003)


@pytest.mark.slow
def test_viewpoint():
    plan = make_smoke_plan("mkai_plus")
    nominal = Viewpoint(**fit_rig(plan.clip_index, plan.controls).fitted["inferred"])
    source = SimulatedSource(SimSettings(moving_camera=True), (64, 64), 1500)
    episode = source.read_episode(0)
    poses = source.embodiment.forward_kinematics(episode.joints[9:10])
    views = nominal, refine_viewpoint(source.embodiment.robot.mesh, poses, episode.frames[9:10], nominal)
    camera_points = [poses[0, :, :, 3] @ view.camera_from_world.T for view in views]
    # Compare projected link positions, because distance and focal length alone are ambiguous.
    check_revision(
        revisions.VIEWPOINT, [view.focal * item[:, :2] / item[:, 2:3] for view, item in zip(views, camera_points)], 0.01
    )


@pytest.mark.slow
def test_encoding(run):
    batch = get_training_batch(run.data)
    decoded = run.model.autoencoder.decode(batch.latents[:, :, 1:])
    check_revision(revisions.ENCODING, [decoded / 255, batch.latents, batch.controls.vectors], 0.002)


def test_training(run):
    with torch.no_grad():
        losses = run.model.compute_loss(get_training_batch(run.data))
    magnitudes = [1 + float(weight.detach().norm()) for weight in run.model.parameters() if weight.requires_grad]
    check_revision(revisions.TRAINING, [losses, np.log(magnitudes)], 0.002)


@pytest.mark.slow
def test_the_autoencoder_and_both_refiners(run, tmp_path):
    trained = {"codec_steps": 3, "codec_width": 8, "restorer_steps": 3, "restorer_width": 4}
    config = run.plan.config.apply_overrides({"backbone.small": trained})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.linalg, "eigh", compute_signed_eigh)
        autoencoder = build_backbone(Planner()(config, run.plan.clip_index.split_manifest)).load_autoencoder()
    clip = torch.from_numpy(run.data.tracks["frames"].compute_clip(*run.plan.clip_index.get_clips("test").table[0]))[
        None
    ]
    latents = autoencoder.encode(clip)
    trained = [100 * autoencoder.networks.decoder(latents.movedim(1, -1)), 100 * autoencoder.refiner.conv_out.weight]
    check_revision(revisions.AUTOENCODER, [latents, trained[0]], 0.02)
    check_revision(
        revisions.REFINER, [autoencoder.decode_future(latents, clip[:, :1]) / 255, trained[1].abs().mean()], 0.005
    )
    finetuning_run = Run(
        Planner()(config.apply_overrides({"model.polish_steps": 3}), run.plan.clip_index.split_manifest), tmp_path
    )
    finetuning_run.fit()
    finetuned = finetuning_run.model.autoencoder
    size = 100 * finetuned.refiner.detail_head[-1].weight.detach().abs().mean()
    check_revision(revisions.MODEL_REFINER, [finetuned.decode_future(latents, clip[:, :1]) / 255, size], 0.005)


def test_contacts():
    rng = np.random.RandomState(0)
    links = rng.uniform(0, 0.4, (200, 2, 3))
    objects = 0.2 + rng.uniform(-0.025, 0.025, (200, 2, 3))
    check_revision(revisions.CONTACTS, [detect_contact_clips(links, objects, np.arange(190), 2, 4)], 1e-3)


def test_scoring(run):
    scores = run.score("test")
    check_revision(
        revisions.SCORING, [scores["psnr"], [clip["psnr"] for clip in run.model.scores.tallies["test"].values]], 0.005
    )


def test_pauses(panda):
    steps = np.random.default_rng(0).normal(size=(400, 8)) * np.linspace(0, 0.006, 400)[:, None]
    digests = [SimpleNamespace(content="a walk")]
    embodiment = Embodiment(panda, panda.joint_names, {})
    source = SimpleNamespace(
        embodiment=embodiment, read_joints=lambda _: 4 * steps.cumsum(0) * ([1] * 7 + [0.15]), digests=digests, name=""
    )
    check_revision(
        revisions.PAUSES, [detect_moving_clips(source, np.array([(0, first) for first in range(392)]), 9)], 1e-3
    )


@pytest.mark.slow
def test_policies():
    data = DataSettings(size=32, sim=SimSettings(close_up=True))
    demonstrations = DemonstrationStore(data, 4)
    env = SimEnv(data, 8).batched(2, record=True)
    env.reset(seed=0, options={"task": "place_cube"})
    ColorFeaturePolicy(demonstrations, "adept").drive(env)
    cloned = [env.joints, SuccessClassifier(demonstrations)(env.video, "place_cube")]
    env.reset(seed=0, options={"task": "place_cube"})
    KeypointPolicy(demonstrations).drive(env)
    check_revision(revisions.POLICIES, [*cloned, env.joints], 0.02)


def test_no_default_has_changed():
    """A run id omits the settings that have their default value. To change a value for users, change the presets."""
    released = json.loads(Path(__file__).with_name("defaults.json").read_text())
    assert flatten_config(RunConfig().to_dict()) == released, (
        "List a new setting in defaults.json, and never change an old one."
    )
