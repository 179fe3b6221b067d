"""Validation of studies before any run starts, and the expansion of a study into distinct runs."""

import json
from pathlib import Path

import pytest

from ablations.grid import plan_studies
from ablations.output_directory import OutputDirectory
from ablations.study import STUDIES_DIRECTORY, StudyOverrides
from experiments.config import load_preset
from experiments.estimation.workload import Workload
from ioi_lightning.config.yaml_loading import read_yaml
from ioi_lightning.recordings.formats import robotwin
from tests.helpers import make_smoke_plan
from tests.recordings.samples import write_plain_files

FILM_SCHEME = Path(__file__).parents[2] / "docs/examples/film.py"


def plan_arm_cells(study, **overrides):
    ((_, cells),) = plan_studies([str(study)], StudyOverrides(**overrides))
    return [cell for cell in cells if not cell.plan.is_reference]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tabel5"], "Did you mean 'table5'"),
        (["smoke", "--arms", "mkia"], "Did you mean 'mkai'"),
        (["smoke", "--preset", "cup"], "Did you mean 'cpu'"),
        (["smoke", "--set", "trainer.max_step=3"], "Did you mean 'trainer.max_steps'"),
        (["smoke", "--set", "lr=3"], "backbone.small.lr, model.lr"),
        (["smoke", "--set", "model.lr=-1"], "model.lr is -1"),
        (["smoke", "--set", "model=3"], "model is 3"),
        (["smoke", "--set", "model.lr"], "KEY=VALUE"),
        (["smoke", "--set", "seed=3"], "Use seeds"),
        (["smoke", "--set", "metrics.test=[fvd]"], "unknown metric 'fvd'"),
        (["smoke", "--set", "model.guidance=2"], "action_dropout"),
        (["smoke", "--set", "trainer.accumulate_grad_batches=3"], "multiple of 3"),
        (["smoke", "--arms", "mkai", "--set", "conditioner.evry=1"], "Did you mean 'conditioner.every'"),
        (["smoke", "--data", "./nowhere"], "no such file or directory"),
        (["smoke", "--backbone", "/nowhere"], "neither a directory nor a hub id"),
        (["smoke", "--set", "data.batch_size=1000000000"], "less than or equal to 4096"),
        (["smoke", "--set", "model.lora_rank=1000000000"], "less than or equal to 1024"),
        (["smoke", "--arms", "adaln", "--set", "conditioner.controls=depth"], "reads vectors"),
        (["smoke", "--set", "trainer.callbacks=NoSuchCallback"], "NoSuchCallback cannot be instantiated"),
        (["smoke", "--data", "a", "--data", "b", "--data", "c", "--mapping", "x", "--mapping", "y"], "2 times for 3"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_output_is_written(invoke_cli, tmp_path, arguments, message):
    status, output = invoke_cli("ablate", *arguments, "--out", tmp_path / "out")
    assert status == 2
    assert message in output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("arms: [mkai]\nseed: [0]", "Did you mean 'seeds'"),
        ("arms: [mkai]\naxes: {model.lr: 0.1}", "must be a list"),
        ("arms: [mkai]\naxes:\n  model.lr: [1]\n  model.lr: [2]", "line 4: 'model.lr' is given twice"),
        ("arms: [mkai]\nset: {trainer.max_steps: 1, trainer: {max_steps: 2}}", "'trainer.max_steps' is given twice"),
        ("arms: [mkai, mkai]", "is already in use"),
        ("arms: [mkai]\nbaseline: adaln", "unknown baseline"),
        ("arms: [mkai\n", "Correct the YAML"),
        (f"arms: [mkai]\naxes: {{model.lr: {[*range(200)]}, data.future: {[*range(200)]}}}", "over the limit"),
    ],
)
def test_invalid_study_file_is_named_in_the_error(invoke_cli, tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    status, output = invoke_cli("ablate", tmp_path / "mine.yaml", "--out", tmp_path / "out")
    assert status == 2
    assert message in output
    assert "mine.yaml" in output


def test_arm_unsupported_by_the_data_is_rejected_with_a_hint(invoke_cli, tmp_path):
    data_arguments = ["--data", write_plain_files(tmp_path), "--mapping", "panda", "--set", "data.moving_clips=false"]
    status, output = invoke_cli("ablate", "table6", *data_arguments, "--out", tmp_path / "out")
    assert status == 2
    assert "calibration" in output
    assert "--arms none,mkai" in output
    assert not (tmp_path / "out").exists()


def test_axis_adds_runs_only_for_the_arms_that_it_affects(tmp_path):
    (tmp_path / "grid.yaml").write_text(
        "arms: [adaln, mkai]\nseeds: [0, 1]\naxes: {conditioner.every: [1, 2], model: {lr: [1e-3, 1e-2]}}"
    )
    cells = plan_arm_cells(tmp_path / "grid.yaml", preset="smoke")
    assert [len({cell.plan.id for cell in cells if cell.arm == arm}) for arm in ("adaln", "mkai")] == [4, 8]
    assert {cell.plan.config.model.lr for cell in cells} == {0.001, 0.01}
    assert len({cell.plan.id for cell in plan_arm_cells("calibration", preset="smoke") if cell.arm == "mkai"}) == 2


@pytest.mark.slow
def test_backbone_axis_gives_each_backbone_its_own_runs_and_reference_rows(workspace_directory, wan21, wan22):
    (workspace_directory / "studies").mkdir()
    (workspace_directory / "studies/first").symlink_to(wan21)
    Path("studies/both.yaml").write_text(f"arms: [adaln]\naxes: {{backbone.pretrained: [first, {wan22}]}}")
    overrides = StudyOverrides.parse({"preset": "tiny.yaml", "data.path": "data", "data.size": 32})
    ((_, cells),) = plan_studies(["studies/both.yaml"], overrides)
    assert [cell.arm for cell in cells] == ["adaln", "repeat_last_frame", "codec"] * 2
    assert [cell.plan.pretrained.directory for cell in cells] == [wan21] * 3 + [wan22] * 3
    assert len({cell.plan.id for cell in cells}) == 6


def test_list_and_size_shorthands_give_the_same_run_id():
    assert make_smoke_plan(changes={"metrics.test": "psnr, action_gain", "data.size": 32}).id == make_smoke_plan().id


def test_edited_plugin_gets_a_new_run_and_its_old_seeds_are_dropped(tmp_path):
    output_directory = OutputDirectory(tmp_path / "out")
    plugin = tmp_path / "film.py"
    for seeds, text in (([0, 1], FILM_SCHEME.read_text()), ([0], FILM_SCHEME.read_text().replace("GELU", "SiLU"))):
        plugin.write_text(text)
        output_directory.register_study(*plan_studies(["smoke"], StudyOverrides(arms=[str(plugin)], seeds=seeds))[0])
    assert len(list(output_directory.path.glob("runs/film-*"))) == 3
    assert [cell.seed for cell in output_directory.read_studies()[0].cells if cell.arm == "film"] == [0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted(file.stem for file in STUDIES_DIRECTORY.glob("*.yaml") if file.stem != "ood_robotwin")
)
def test_every_bundled_study_can_be_planned(name):
    arms = read_yaml(STUDIES_DIRECTORY / f"{name}.yaml")["arms"]
    assert len({cell.plan.id for cell in plan_arm_cells(name)}) >= len(arms)


def test_robotwin_split_and_paper_preset_match_the_paper():
    test_tasks = set(read_yaml(STUDIES_DIRECTORY / "ood_robotwin.yaml")["set"]["data.split.test_tasks"])
    assert len(test_tasks) == 10
    assert test_tasks < set(robotwin.TASKS)
    assert "place_burger_fries" in test_tasks
    assert not test_tasks & {"place_bread_basket", "place_object_stand"}
    paper = load_preset("paper")
    assert (paper.model.lr, paper.model.warmup_steps) == (5e-5, 2000)
    assert (paper.data.batch_size, paper.trainer.max_steps) == (32, 100_000)


@pytest.mark.parametrize(
    ("head_count", "ffn_dim", "channels", "spatial_stride", "frozen_params", "block_params", "token_count"),
    [(12, 8960, 16, 8, 1419e6, 46.4e6, 1280), (24, 14336, 48, 16, 5000e6, 163.7e6, 320)],
)
def test_wan_parameter_and_token_counts_on_the_meta_device(
    tmp_path, monkeypatch, head_count, ffn_dim, channels, spatial_stride, frozen_params, block_params, token_count
):
    configs = {
        "transformer/config.json": {
            "_class_name": "WanTransformer3DModel",
            "patch_size": [1, 2, 2],
            "num_attention_heads": head_count,
            "ffn_dim": ffn_dim,
            "in_channels": channels,
            "out_channels": channels,
            "num_layers": 30,
        },
        "vae/config.json": {
            "_class_name": "AutoencoderKLWan",
            "z_dim": channels,
            "scale_factor_spatial": spatial_stride,
            "latents_mean": [0] * channels,
            "latents_std": [1] * channels,
        },
        "scheduler/scheduler_config.json": {"flow_shift": 3.0},
    }
    for name, content in configs.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(json.dumps(content))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path)
    settings = {"backbone.pretrained": f"Wan-AI/{head_count}", "data.size": [256, 256], "data.future": 16}
    workload = Workload.from_plan(make_smoke_plan(changes=settings))
    assert workload.frozen_params == pytest.approx(frozen_params, rel=1e-3)
    assert workload.token_count == token_count
    # 15 side blocks. Each lacks the four square matrices of text cross-attention, and adds one output projection.
    assert workload.trainable_params == pytest.approx(15 * (block_params - 3 * (128 * head_count) ** 2), rel=5e-3)
