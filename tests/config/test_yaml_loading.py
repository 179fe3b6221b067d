import pytest

from ioi_lightning import InputError
from ioi_lightning.config.yaml_loading import read_yaml

NESTED = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
MERGED = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))


def read_text_as_yaml(text, directory):
    (directory / "a.yaml").write_text(text)
    return read_yaml(directory / "a.yaml")


def test_dates_stay_text_and_ordinary_aliases_work(tmp_path):
    text = "title: 2026-13-01\nday: 2026-01-02\na: &a {x: 1, y: 2}\nb: &b {<<: *a, x: 3}\nc: {<<: *b}"
    merged = {"x": 3, "y": 2}
    assert read_text_as_yaml(text, tmp_path) == {
        "title": "2026-13-01",
        "day": "2026-01-02",
        "a": {"x": 1, "y": 2},
        "b": merged,
        "c": merged,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NESTED, "aliases repeat over"),
        (MERGED, "aliases repeat over"),
        ("x: 1\na: &a [*a]", "line 2: an alias refers to its own anchor"),
        ("a: &a {<<: *a}", "refers to its own anchor"),
        ("a: " + "[" * 600 + "]" * 600, "levels deep"),
        ("a: 0x_", "'0x_' is not a valid int"),
        ("a: {b: 1, b: 2}", "'b' is given twice"),
        ("a: {{b}}", "a key must be a name"),
    ],
    ids=range(8),
)
def test_yaml_that_would_hang_crash_or_lose_a_value_is_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=f"a.yaml.*{message}"):
        read_text_as_yaml(text, tmp_path)
