"""A bundled part keeps its identity through refactoring, and loses it when its behaviour may have changed."""

import json
from pathlib import Path

import pytest

from ioi_lightning.controls.base import Control
from ioi_lightning.plugins import identity
from ioi_lightning.plugins.registry import CONTROLS, SCHEMES
from ioi_lightning.plugins.source_hash import normalize_identifiers

SOURCE = """
from torch import nn

SCALE = 2


def scale_tokens(tokens, offset: float):
    result = tokens * SCALE
    return result - offset


class Example(nn.Module):
    requires = ("joints",)

    def __init__(self, size: int = 4):
        self.projection = nn.Linear(size, size, bias=False)

    def encode(self, controls):
        return scale_tokens(self.projection(controls), 1)
"""


def test_the_manifest_matches_the_source():
    """After a refactoring, run ``python -m ioi_lightning.plugins.identity``."""
    assert json.loads(Path(identity.__file__).with_name("identities.json").read_text()) == identity.build_manifest()


@pytest.mark.parametrize(
    ("old", "new", "is_equivalent"),
    [
        ("result", "scaled", True),
        ("scale_tokens", "apply_scale", True),
        ("SCALE", "_GAIN", True),
        ("Example", "Renamed", True),
        ("offset: float", "offset: int", True),
        ("SCALE = 2", '"""A docstring."""\nSCALE = 2  # and a comment', True),
        ("SCALE = 2", "SCALE = 3", False),
        ("result - offset", "offset - result", False),
        ("tokens, offset: float", "offset, tokens", False),
        ("return result", "return tokens", False),
        ("projection", "linear", False),
        ("encode", "unused", False),
        ("requires", "unused", False),
        ("size", "width", False),
        ("bias=False", "device=False", False),
    ],
)
def test_only_equivalent_sources_have_one_normal_form(old, new, is_equivalent):
    edited = SOURCE.replace(old, new)
    assert edited != SOURCE
    assert (normalize_identifiers((edited.encode(),)) == normalize_identifiers((SOURCE.encode(),))) == is_equivalent


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (b"KinematicFusionEmbedder", b"Fusion", set()),
        (b"4 * spec.channels", b"5 * spec.channels", {"mkai", "perspective"}),
    ],
)
def test_an_edit_in_a_clone_changes_the_schemes_that_depend_on_it(monkeypatch, old, new, expected):
    def compute_identities():
        return {name: identity.compute_identity(SCHEMES.find_file(name)) for name in ("mkai", "perspective", "adaln")}

    def read_edited(path, read_bytes=Path.read_bytes):
        return read_bytes(path).replace(old, new) if path == SCHEMES.find_file("mkai") else read_bytes(path)

    before = compute_identities()
    assert old in SCHEMES.find_file("mkai").read_bytes()
    monkeypatch.setattr(Path, "read_bytes", read_edited)
    assert {name for name, value in compute_identities().items() if value != before[name]} == expected


@pytest.mark.parametrize("name", CONTROLS.list_names())
def test_a_bundled_control_declares_the_name_of_its_file(name):
    assert CONTROLS.load_class(name, Control).name == name
