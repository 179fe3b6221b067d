"""``ioi fit``, ``validate``, ``test`` and ``predict``, which use Lightning's argument parser."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from pathlib import Path
from typing import Any, Literal

import lightning
import yaml
from lightning.pytorch.cli import LightningArgumentParser

from ablations.cli._data_flags import add_data_flags, build_data_overrides
from ablations.console import console, show_progress
from experiments.config import Overrides, RunConfig, build_config, flatten_config, resolve_paths
from experiments.config.settings_reference import describe_settings
from experiments.runs import standalone
from experiments.runs.directory import RunDirectory
from ioi_lightning.config.yaml_loading import read_yaml
from ioi_lightning.errors import InputError

type Command = Literal["fit", "validate", "test", "predict"]

_USAGE = "%(prog)s [options] [--KEY VALUE ...]"
_UNSET = "(the preset's)"
"""The default of every setting's flag. None cannot serve, because it is a valid value."""
_COMMAND_OPTIONS = ("out", "preset", "callbacks")
"""Flags that are not settings, but that a --config file may also contain."""


def run_command(command: Command, argv: list[str]) -> None:
    """Build the run's config from ``argv``, and print it, train the model or evaluate it."""
    file_arguments, remaining_argv = _build_file_parser().parse_known_args(argv)
    if {"-h", "--help"} & set(remaining_argv):
        print(_format_help(command), end="")
        return
    checkpoint_path = file_arguments.ckpt_path
    if checkpoint_path and command == "fit":
        raise InputError("'ioi fit' takes no --ckpt_path. It resumes or extends the run in --out from its checkpoint.")
    config, output_directory = _resolve_config(command, file_arguments, remaining_argv)
    if file_arguments.print_config:
        print(yaml.safe_dump(config.to_dict(), sort_keys=False), end="")
    elif command == "fit":
        with show_progress():
            model_directory = standalone.fit_run(config, output_directory)
        console.print(f"The trained model is in {model_directory}.")
    else:
        with show_progress():
            result = standalone.evaluate_run(config, output_directory, command, checkpoint_path=checkpoint_path)
        for metric, value in result.metrics.items():
            console.print(f"{metric:<13} {value:.4f}")
        console.print(f"Wrote {result.directory}.")


def _resolve_config(command: Command, file_arguments: Namespace, argv: list[str]) -> tuple[RunConfig, Path]:
    """Return the config and the output directory. Flags override --config files, which override the base config."""
    flag_values = _build_value_parser(command).parse_args(argv).as_dict()
    overrides: Overrides = {}
    for path in map(Path, file_arguments.config):
        overrides |= resolve_paths(read_yaml(path), Path(), path)
    options = {key: flag_values.pop(key) or overrides.get(key) for key in _COMMAND_OPTIONS}
    overrides = {key: value for key, value in overrides.items() if key not in _COMMAND_OPTIONS}
    flag_overrides = {key: value for key, value in flatten_config(flag_values).items() if value != _UNSET}
    overrides |= resolve_paths(flag_overrides, Path())
    overrides |= build_data_overrides(file_arguments, is_trained_run=command != "fit")
    if options["callbacks"]:
        overrides |= resolve_paths({"trainer.callbacks": options["callbacks"]}, Path())

    output_directory = Path(
        options["out"] or _find_run_directory(file_arguments.ckpt_path) or "runs/single"
    ).expanduser()
    location = " or ".join([*file_arguments.config, f"ioi {command}"])
    stored_config = None if options["preset"] else standalone.load_stored_config(output_directory)
    if stored_config:
        return stored_config.apply_overrides(overrides, location), output_directory
    return build_config(options["preset"] or "cpu", overrides, location), output_directory


def _find_run_directory(checkpoint_path: Path | None) -> Path | None:
    parents = checkpoint_path.absolute().parents if checkpoint_path else ()
    return next((parent for parent in parents if RunDirectory(parent).record), None)


def _build_file_parser() -> ArgumentParser:
    """Return the parser that runs first. Lightning's parser would treat --data.size as a field of --data."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False, usage=SUPPRESS)
    add_flag = parser.add_argument
    add_flag(
        "--config",
        "-c",
        action="append",
        default=[],
        metavar="FILE",
        help="YAML file of settings, which flags override",
    )
    add_flag("--print_config", action="store_true", help="print the resolved settings and exit")
    add_flag(
        "--ckpt_path",
        type=lambda text: Path(text).expanduser(),
        metavar="FILE",
        help="validate, test and predict: use this checkpoint of the run instead of its final weights",
    )
    add_data_flags(parser)
    return parser


def _build_value_parser(command: Command) -> LightningArgumentParser:
    """Return the parser of the other flags. It accepts any YAML value for a setting, which ``RunConfig`` validates."""
    parser = LightningArgumentParser(prog=f"ioi {command}", usage=_USAGE)
    add_flag = parser.add_argument
    add_flag("--out", type=str | None)
    add_flag("--preset", type=str | None)
    add_flag("--conditioner", type=dict[str, Any], default={})
    add_flag("--callbacks", type=list[lightning.Callback], default=[])
    for key in RunConfig.list_dotted_keys():
        if key != "conditioner":
            add_flag(f"--{key}", type=Any, default=_UNSET)
    return parser


def _format_help(command: Command) -> str:
    """Return the help text for the flags of both parsers, with the type and the description of each setting."""
    parser = ArgumentParser(f"ioi {command}", usage=_USAGE, parents=[_build_file_parser()])
    add_flag = parser.add_argument
    add_flag("--out", metavar="DIR", help="the run's output directory (default: that of --ckpt_path, or runs/single)")
    add_flag(
        "--preset",
        metavar="NAME",
        help="bundled preset or config file (default: the config stored in the output directory, or else cpu)",
    )
    add_flag(
        "--callbacks", metavar="LIST", help="Lightning callbacks; --callbacks.help CLASS lists a class's arguments"
    )
    group = parser.add_argument_group(
        "settings",
        "Values are YAML. Defaults come from the preset, and --print_config shows them. "
        "Set one option of the scheme as in --conditioner.every=1.",
    )
    for setting in describe_settings():
        help_text = f"{setting.description} (type: {setting.type_name})"
        group.add_argument(f"--{setting.key}", metavar="VALUE", help=help_text.replace("%", "%%"))
    return parser.format_help()
