"""Load presets: YAML config files that are bundled with the package or written by the user."""

from pathlib import Path

from experiments.config.overrides import Overrides
from experiments.config.paths import resolve_paths
from experiments.config.settings import RunConfig
from ioi_lightning.config.yaml_loading import read_yaml
from ioi_lightning.errors import InputError, make_unknown_name_error

PRESET_DIRECTORY = Path(__file__).parents[1] / "presets"


def find_yaml(name: str, bundled_directory: Path, kind: str) -> Path:
    """Return the file ``<name>.yaml`` in ``bundled_directory`` if it exists, and otherwise ``name`` as a path.

    Args:
        kind: The type of the file, such as ``"preset"``, for the error message about an unknown name.
    """
    bundled_names = sorted(file.stem for file in bundled_directory.glob("*.yaml"))
    if name in bundled_names:
        return bundled_directory / f"{name}.yaml"
    path = Path(name)
    if path.suffix.lower() in (".yaml", ".yml") or path.is_file():
        return path
    raise make_unknown_name_error(kind, name, bundled_names)


def load_preset(name: str) -> RunConfig:
    """Load a preset by name or path. Its optional key ``extends`` names a bundled preset to inherit from."""
    file = find_yaml(name, PRESET_DIRECTORY, "preset")
    content = read_yaml(file)
    parent_name = content.pop("extends", None)
    if parent_name and find_yaml(str(parent_name), PRESET_DIRECTORY, "preset").parent != PRESET_DIRECTORY:
        raise InputError(f"{file}: extends must name a bundled preset, such as cpu.")
    parent = load_preset(parent_name) if parent_name else RunConfig()
    return parent.apply_overrides(resolve_paths(content, file.parent, file), file)


def load_tuned_overrides(preset: str) -> dict[str, Overrides]:
    """Return the tuned hyperparameters of a bundled preset, by scheme. ``extends`` does not inherit them."""
    file = find_yaml(preset, PRESET_DIRECTORY, "preset")
    tuned_file = PRESET_DIRECTORY / "tuned" / file.name
    if file.parent == PRESET_DIRECTORY and tuned_file.exists():
        return read_yaml(tuned_file)
    return {}


def build_config(preset: str, overrides: Overrides, location: object) -> RunConfig:
    """Load ``preset``, apply its tuned hyperparameters for the selected scheme, and then apply ``overrides``.

    Args:
        location: The file or flag that ``overrides`` came from, for error messages.
    """
    config = load_preset(preset)
    scheme = config.apply_overrides(overrides, location).scheme
    tuned_overrides = load_tuned_overrides(preset).get(scheme, {})
    return config.apply_overrides(tuned_overrides | overrides, location)
