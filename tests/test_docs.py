"""Check the manual against the code. ``tox -e docs`` checks the links and anchors between its pages."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from ablations.study import STUDIES_DIRECTORY
from ablations.study_file import Study
from experiments.config import RunConfig
from ioi_lightning.config.yaml_loading import read_yaml
from ioi_lightning.recordings.mapping import Mapping

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"


@pytest.mark.slow
def test_generated_reference_is_current():
    command = [sys.executable, DOCS / "generate_reference.py", "--check"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_every_bundled_study_is_documented():
    text = (DOCS / "guides/studies.md").read_text()
    assert [path.stem for path in STUDIES_DIRECTORY.glob("*.yaml") if f"`{path.stem}`" not in text] == []


def test_navigation_lists_every_page():
    navigation = str(tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"])
    assert [page for page in DOCS.rglob("*.md") if f"'{page.relative_to(DOCS)}'" not in navigation] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))], ids=lambda page: page.name
)
def test_link_targets_exist(page):
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        target = page.parent / relative_path
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("page", "schema"),
    [
        ("tutorial.md", Study),
        ("guides/studies.md", Study),
        ("guides/data.md", Study),
        ("guides/lightning.md", Study),
        ("guides/custom-scheme.md", Study),
        ("reference/mappings.md", Mapping),
    ],
)
def test_yaml_examples_are_valid(tmp_path, page, schema):
    examples = re.findall(r"```yaml\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        (tmp_path / "example.yaml").write_text(example)
        content = read_yaml(tmp_path / "example.yaml")
        schema.parse({"arms": ["none"]} | content if schema is Study else content, page)
        RunConfig().apply_overrides(content.get("set", {}), page)
