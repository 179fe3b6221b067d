"""The ids that each setting affects, and the parsing of overrides."""

import numpy as np
import pytest

from experiments.config import (
    RunConfig,
    flatten_config,
    load_preset,
    parse_assignments,
    setting_categories,
    unflatten_config,
)
from ioi_lightning import InputError
from ioi_lightning.config.settings import ModelSettings
from tests.helpers import make_set_flags, make_smoke_plan

BASE_OVERRIDES = {"model.action_dropout": 0.1}
WEIGHT_SETTINGS = {
    "scheme": "adaln",
    "seed": 1,
    "conditioner": {"every": 1},
    "data.size": 48,
    "data.history": 5,
    "data.future": 4,
    "data.memory": 1,
    "data.clip_stride": 4,
    "data.contact_repeats": 2,
    "data.batch_size": 2,
    "data.sim.episodes": 24,
    "data.sim.frames": 49,
    "data.sim.tasks": ["stack_cubes"],
    "data.sim.fumble_rate": 0.5,
    "data.sim.fumble_cm": [1, 2],
    "data.sim.wobble_cm": 2,
    "data.sim.fumble_degrees": 9,
    "data.sim.fixed_colours": True,
    "data.sim.moving_camera": True,
    "data.sim.close_up": True,
    "data.sim.textured": False,
    "data.sim.first_episode": 7,
    "data.split.validation": 0.2,
    "data.split.test": 0.4,
    "data.split.test_tasks": ["stack_cubes"],
    "data.split.by_time": True,
    "data.split.folds": 2,
    "data.render.max_faces": 200,
    "data.render.views": ["top"],
    "backbone.small.layers": 4,
    "backbone.small.heads": 4,
    "backbone.small.head_size": 8,
    "backbone.small.ffn_width": 8,
    "backbone.small.codec_frames": 2,
    "backbone.small.codec_pixels": 4,
    "backbone.small.codec_channels": 8,
    "backbone.small.codec_chroma": 7,
    "backbone.small.codec_steps": 7,
    "backbone.small.codec_width": 7,
    "backbone.small.restorer_steps": 7,
    "backbone.small.restorer_width": 7,
    "backbone.small.bundled": True,
    "backbone.small.steps": 7,
    "backbone.small.batch_size": 2,
    "backbone.small.lr": 0.7,
    "backbone.small.shift": 7,
    "backbone.small.history": False,
    "model.optimizer": "adamw",
    "model.muon_rows": 7,
    "model.lr": 0.7,
    "model.weight_decay": 0.7,
    "model.warmup_steps": 7,
    "model.schedule": "wsd",
    "model.decay_fraction": 0.3,
    "model.train_shift": 7,
    "model.lora_rank": 2,
    "model.ema_decay": 0.7,
    "model.head": True,
    "model.history_noise": 0.7,
    "model.action_dropout": 0.7,
    "trainer.max_steps": 7,
    "trainer.gradient_clip_val": 7,
    "trainer.precision": "bf16-mixed",
    "trainer.callbacks": [{"class_path": "EarlyStopping", "init_args": {"monitor": "validation/psnr"}}],
}
SCORE_SETTINGS = {
    "data.test_clips": 4,
    "model.guidance": 2,
    "model.solver": "unipc",
    "model.sample_steps": 7,
    "model.sample_shift": 7,
    "metrics.test": ["ssim"],
    "metrics.rollout_chunks": 2,
}
INVARIANT_SETTINGS = {
    "data.render.calibration_error": [1, 1],  # unused by the orthographic views
    "metrics.validation": ["ssim"],
    "metrics.batch_size": 3,
    "metrics.i3d_weights": "i3d.pt",
    "model.gradient_checkpointing": True,
    "model.compile": True,
    "trainer.val_check_interval": 7,
    "trainer.accumulate_grad_batches": 2,
    "trainer.accelerator": "auto",
    "trainer.devices": 2,
    "trainer.num_nodes": 2,
    "trainer.strategy": "fsdp",
    "trainer.checkpoint_every": 7,
    "trainer.loggers": ["CSVLogger"],
}
VALIDATION_CLIP_SETTINGS = {"data.validation_clips": 3}
"""This affects the test scores, because the noise ids of the test clips follow those of the validation clips."""
RECORDING_SETTINGS = {"data.crop": [0, 0, 0.5, 1], "data.frame_stride": 2, "data.moving_clips": True}
TEXT_SETTINGS = {"backbone.prompt": "a robot", "backbone.instructions": True}
ADAPTATION_SETTINGS = {f"backbone.adaptation.{key}": 7 for key in ("steps", "rank", "batch_size", "lr")}
HEAD_SETTINGS = {"model.head_only": True, "model.head_size": 7, "model.head_frames": 3, "model.head_lr": 0.7}

SIMULATOR_CASES = WEIGHT_SETTINGS | SCORE_SETTINGS | INVARIANT_SETTINGS | VALIDATION_CLIP_SETTINGS
PRETRAINED_CASES = RECORDING_SETTINGS | TEXT_SETTINGS | ADAPTATION_SETTINGS
SEPARATELY_TESTED_KEYS = [
    # Ids hash the content that these select. See tests/ablations and tests/data.
    "data.path",
    "data.test_path",
    "data.reader",
    "data.mapping",
    "data.cameras",
    "data.include",
    "data.exclude",
    "data.keep_static_video",
    "backbone.pretrained",
    # See tests/data/test_recording_defaults.py.
    "data.auto",
    "data.commanded",
    "data.split.fold",
    # These require a refiner and an optional library.
    "model.polish_steps",
    "data.render.backend",
]


def test_every_setting_has_a_test_case():
    tested_keys = [*SIMULATOR_CASES, *PRETRAINED_CASES, *HEAD_SETTINGS, *SEPARATELY_TESTED_KEYS]
    assert sorted(tested_keys) == sorted(RunConfig.list_dotted_keys())


@pytest.mark.slow
@pytest.mark.parametrize(("key", "value"), SIMULATOR_CASES.items())
def test_setting_changes_only_the_ids_that_it_affects(key, value):
    original = make_smoke_plan(changes=BASE_OVERRIDES)
    changed = make_smoke_plan(changes=BASE_OVERRIDES | {key: value})
    assert original.config != changed.config or key in INVARIANT_SETTINGS
    assert (original.weights_id != changed.weights_id) == (key in WEIGHT_SETTINGS)
    assert (original.id == changed.id) == (key in INVARIANT_SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize(("key", "value"), PRETRAINED_CASES.items())
def test_recording_text_and_adaptation_settings_change_the_weights_id(key, value, workspace_directory, wan21):
    overrides = {"data.path": str(workspace_directory / "data"), "data.future": 4, "backbone.pretrained": str(wan21)}
    original = make_smoke_plan(changes=overrides)
    changed = make_smoke_plan(changes=overrides | {key: value})
    assert original.weights_id != changed.weights_id


@pytest.mark.parametrize(("key", "value"), HEAD_SETTINGS.items())
def test_head_settings_change_the_weights_id_of_a_model_with_a_head(key, value):
    original = make_smoke_plan(changes={"model.head": True})
    assert make_smoke_plan(changes={"model.head": True, key: value}).weights_id != original.weights_id


def test_render_settings_change_the_weights_id_of_schemes_that_use_them():
    config = RunConfig().apply_overrides({"data.render.backend": "pytorch3d"})
    assert "data.render.backend" in setting_categories.get_weight_settings(config)
    miscalibrated = make_smoke_plan("perspective", {"data.render.calibration_error": [1, 1]})
    assert miscalibrated.weights_id != make_smoke_plan("perspective").weights_id


def test_adding_a_setting_in_a_later_release_changes_no_id(monkeypatch):
    class ExtendedModelSettings(ModelSettings):
        new_setting: int = 3

    class ExtendedConfig(RunConfig):
        model: ExtendedModelSettings = ExtendedModelSettings()

    config = load_preset("smoke")
    expected = setting_categories.get_weight_settings(config)
    monkeypatch.setattr(setting_categories, "_DEFAULTS", flatten_config(ExtendedConfig().to_dict()))
    assert setting_categories.get_weight_settings(ExtendedConfig.parse(config.to_dict(), "")) == expected


@pytest.mark.parametrize("seed", range(40))
def test_flags_sections_and_dotted_keys_give_the_same_config(seed):
    rng = np.random.default_rng(seed)
    settings = WEIGHT_SETTINGS | SCORE_SETTINGS | INVARIANT_SETTINGS
    del settings["metrics.i3d_weights"]  # a flag would resolve it to an absolute path
    del settings["data.split.folds"]  # conflicts with other split settings
    keys = rng.choice(sorted(settings), rng.integers(1, 15), replace=False).tolist()
    overrides = BASE_OVERRIDES | {key: settings[key] for key in keys}
    default_flags = parse_assignments(make_set_flags()[1:])

    config = RunConfig().apply_overrides(parse_assignments(make_set_flags(overrides)[1:]))
    assert config == RunConfig().apply_overrides(default_flags | overrides)
    assert config == RunConfig().apply_overrides(default_flags).apply_overrides(unflatten_config(overrides, ""))
    assert config == RunConfig.parse(config.to_dict(), "")
    assert set(setting_categories.get_non_default_settings(config)) <= set(flatten_config(default_flags | overrides))


@pytest.mark.parametrize("seed", range(20))
def test_misspelled_key_is_rejected_with_a_suggestion(seed):
    rng = np.random.default_rng(seed)
    long_keys = [key for key in RunConfig.list_dotted_keys() if len(key.rpartition(".")[2]) > 8]
    key = str(rng.choice(long_keys))
    deleted_index = len(key) - int(rng.integers(1, 6))
    misspelled_key = key[:deleted_index] + key[deleted_index + 1 :]
    with pytest.raises(InputError, match=key.rpartition(".")[2]):
        RunConfig().apply_overrides({misspelled_key: 1})
