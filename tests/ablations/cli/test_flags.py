import pkgutil
from argparse import ArgumentParser
from importlib import import_module

import pytest

from ablations import cli

COMMAND_MODULES = [
    module.name
    for module in pkgutil.iter_modules(cli.__path__)
    if not module.name.startswith("_") and module.name != "single_run"
]


@pytest.mark.parametrize("module_name", COMMAND_MODULES)
def test_every_argument_has_help_text(module_name):
    parser = ArgumentParser()
    import_module(f"ablations.cli.{module_name}").add_flags(parser)
    assert [action.dest for action in parser._actions if not action.help] == []


@pytest.mark.parametrize(
    ("flag", "value", "expected_message"),
    [
        ("--frames", "many", "expected an integer, got 'many'"),
        ("--frames", "0", "must be at least 1, got 0"),
        ("--start", "-1", "must be at least 0, got -1"),
        ("--state", "1,x", "expected comma-separated numbers, got '1,x'"),
    ],
)
def test_invalid_value_is_reported_with_its_flag(capsys, flag, value, expected_message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["rollout", "demo", flag, value])
    assert f"{flag}: {expected_message}" in capsys.readouterr().err
