"""The descriptions of the settings, which ``--help`` and the manual show."""

import re
from typing import Literal

import pytest

from experiments.config import RunConfig
from experiments.config.settings_reference import SettingDescription, describe_settings
from ioi_lightning.config.base import StrictModel


class OptimizerSettings(StrictModel):
    name: Literal["adamw", "muon"] = "muon"
    """Update rule,
    by name."""
    betas: tuple[float, float] = (0.9, 0.99)


class BaseSettings(StrictModel):
    tags: tuple[str, ...] | None = None
    """Labels of the run."""


class ExampleSettings(BaseSettings):
    optimizer: OptimizerSettings = OptimizerSettings()


def test_descriptions_cover_inherited_nested_and_undocumented_settings():
    assert list(describe_settings(ExampleSettings)) == [
        SettingDescription("tags", "list[str] | null", None, "Labels of the run."),
        SettingDescription("optimizer.name", "'adamw' | 'muon'", "muon", "Update rule, by name."),
        SettingDescription("optimizer.betas", "[float, float]", [0.9, 0.99], ""),
    ]


def test_every_run_and_trainer_setting_has_a_description():
    settings = [setting for setting in describe_settings() if "." not in setting.key or "trainer." in setting.key]
    assert {"seed", "trainer.max_steps"} <= {setting.key for setting in settings}
    assert [setting.key for setting in settings if not setting.description.endswith(".")] == []


@pytest.mark.parametrize("command", ["fit", "validate", "test", "predict"])
def test_help_gives_each_settings_type_and_meaning(run_cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "1000")
    text = " ".join(run_cli(command, "--help").split())
    type_names = dict(re.findall(r"--([\w.]+) VALUE (?!\.\.\.).*?\(type: ([^)]+)\)", text))
    assert list(type_names) == RunConfig.list_dotted_keys()
    assert [key for key, type_name in type_names.items() if "Any" in type_name] == []
    assert type_names["trainer.max_steps"] == "int"
    description = next(setting.description for setting in describe_settings() if setting.key == "data.size")
    assert description and f"--data.size VALUE {description} (type: [int, int])" in text
