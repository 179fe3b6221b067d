"""CSV dialects of joint files, read through ``ioi render``."""

import numpy as np
import pytest
from PIL import Image

from ioi_lightning.media.video import count_frames
from tests.recordings.samples import PANDA_JOINT_NAMES, make_panda_joints

ROWS = [PANDA_JOINT_NAMES, *([f"{value:.4f}" for value in row] for row in make_panda_joints(3)[::7])]


def format_csv(rows=ROWS, delimiter=",", end="\n"):
    return end.join(delimiter.join(row) for row in rows) + end


EQUIVALENT_FILES = {
    "bom and crlf": "\ufeff" + format_csv(end="\r\n"),
    "decimal commas": format_csv(delimiter=";").replace(".", ","),
    "quoted decimal commas": format_csv([[f'"{cell}"'.replace(".", ",") for cell in row] for row in ROWS]),
    "tabs": format_csv(delimiter="\t"),
    "spaces": format_csv(delimiter="   "),
    "padding": format_csv(delimiter=" , "),
    "blank rows": "\n" + format_csv(end="\n\n,,,\n"),
    "reordered": format_csv([row[::-1] for row in ROWS]),
    "capitals": format_csv().upper(),
    "a title": "Run 7, exported today\nfps,30\n\n" + format_csv(),
    "a commented header": "# " + format_csv(),
    "other columns": format_csv([["time", *ROWS[0], "note", ""], *(["12:00:01", *row, "ok", ""] for row in ROWS[1:])]),
    "a comment": format_csv().replace("\n", "\n# checked manually\n", 2),
    "an error in another column": format_csv([["time", *ROWS[0]], *(["#N/A", *row] for row in ROWS[1:])]),
    "a row of units": format_csv([ROWS[0], ["rad"] * 7 + ["m"], *ROWS[1:]]),
    "units that differ": format_csv(
        [ROWS[0], ["[deg]"] * 7 + ["[mm]"]]
        + [[f"{value:.12f}" for value in np.array(row, float) * ([180 / np.pi] * 7 + [1000])] for row in ROWS[1:]]
    ),
    "a row of groups": format_csv([["arm"] * 7 + ["hand"], *ROWS]),
    "an unnamed index": format_csv([["", *ROWS[0]], *([str(i), *row] for i, row in enumerate(ROWS[1:]))]),
}


@pytest.fixture
def render(invoke_cli, tmp_path):
    def run_render(content, output_name="views.npy", *flags):
        (tmp_path / "joints.csv").write_text(content, newline="")
        path_flags = ["--joints", tmp_path / "joints.csv", "--out", tmp_path / output_name]
        return invoke_cli("render", "--urdf", "panda", *path_flags, "--size", 32, *flags)

    return run_render


@pytest.mark.slow
@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_csv_dialects_give_the_same_renders(name, render, tmp_path):
    assert render(format_csv(), "expected.npy")[0] == render(EQUIVALENT_FILES[name])[0] == 0
    expected = np.load(tmp_path / "expected.npy")
    assert expected.shape == (3, 3, 32, 32, 3) and not np.array_equal(expected[0], expected[2])
    assert np.array_equal(np.load(tmp_path / "views.npy"), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_csv(ROWS[1:]), "no header"),
        (format_csv().replace(".", ","), "line 2: 16 cells for 8 column names"),
        (format_csv(delimiter=";").replace(".", ",", 9), "mixes points and commas"),
        (format_csv().replace(ROWS[2][1], "n/a"), "line 3: 'panda_joint2' is 'n/a'"),
        (format_csv().replace("panda_joint3", "panda_jiont3"), "Did you mean 'panda_joint3'"),
        (format_csv().replace("panda_joint3", "panda_joint2"), "2 columns called"),
        ("panda_joint2\n-45\n", "--degrees"),
    ],
)
def test_ambiguous_file_is_rejected_with_its_cause(render, content, message, tmp_path):
    exit_code, output = render(content)
    assert exit_code == 2 and "joints.csv" in output and message in output
    assert not (tmp_path / "views.npy").exists()


def test_render_writes_png_gif_and_mp4(render, tmp_path):
    for name in ("a.png", "a.gif", "a.mp4"):
        assert render(format_csv(), name)[0] == 0
    assert Image.open(tmp_path / "a.png").size == (96, 96)
    assert Image.open(tmp_path / "a.gif").n_frames == count_frames(tmp_path / "a.mp4") == 3


def test_render_overwrites_only_its_own_output(render, tmp_path):
    assert render(format_csv(), "render.png")[0] == render(format_csv(), "render.png", "--size", 16)[0] == 0
    (tmp_path / "photo.png").write_text("user data")
    exit_code, output = render("not a table", "photo.png")
    assert exit_code == 2 and "was not written by ioi" in output
    assert (tmp_path / "photo.png").read_text() == "user data"
