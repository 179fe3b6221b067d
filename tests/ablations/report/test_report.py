"""Report files from synthetic results, whose statistics are known."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from rich.console import Console

from ablations import console
from experiments.reporting.pages import encode_data_url
from experiments.reporting.tables import Table
from tests.ablations.report.synthetic_results import SPECIAL_CHARACTERS, SyntheticRun, write_study
from tests.helpers import read_rows


@pytest.mark.slow
def test_report_of_format_1_has_means_differences_tasks_and_crossing(tmp_path, run_cli):
    points = [("base", 0, 20), ("base", 4, 20), ("other", 0, 23), ("other", 4, 19)]
    runs = [SyntheticRun(arm, {"psnr": y + 0.2 * seed}, seed, {"level": x}) for arm, x, y in points for seed in (0, 1)]
    write_study(tmp_path, runs, format_version=1)
    run_cli("report", tmp_path)
    text = (tmp_path / "report.md").read_text()
    assert "| other level=0 | 2 | **23.10 ± " in text
    assert "| other level=4 vs base level=4 | -1.00 ± 0.00 (p&lt;0.001) |" in text
    assert "| push | 4 | 22.53 ± " in text
    assert "“other” crosses “base” near 3." in text
    assert "same 8 test clips" in text
    assert "one seed" not in text
    assert [row["level"] for row in read_rows(tmp_path / "results.csv")] == list("00440044")
    run_cli("report", tmp_path, "--baseline", "other")
    assert "| base level=4 vs other level=4 | +1.00" in (tmp_path / "report.md").read_text()


def test_crossing_on_a_log_axis_is_interpolated_in_log_space(tmp_path, run_cli):
    points = [("base", 1, 20), ("base", 100, 20), ("other", 1, 21), ("other", 100, 19)]
    write_study(tmp_path, [SyntheticRun(arm, {"mine": y}, axes={"model.lr": x}) for arm, x, y in points])
    run_cli("report", tmp_path)
    assert "“other” crosses “base” near 10." in (tmp_path / "report.md").read_text()


def test_different_test_sets_get_separate_sections_with_stable_colors(tmp_path, run_cli):
    write_study(tmp_path, [SyntheticRun("base", {"psnr": 20}), SyntheticRun("other", {"psnr": 30}, test_set="other")])
    assert "omits the variance between training runs" in run_cli("report", tmp_path)
    text = (tmp_path / "report.md").read_text()
    assert text.count("### Scores\n") == 2
    assert "Difference" not in text
    assert "significan" not in text.lower()
    first_plot, second_plot = ((tmp_path / f"figures/{index}-mine-horizon.svg").read_text() for index in (1, 2))
    page = (tmp_path / "report.html").read_text()
    (color,) = set(re.findall(r'background: (#\w+)"></i>other', page))
    assert color in second_plot
    assert color not in first_plot


def test_reference_has_one_csv_row_and_stale_figures_are_removed(tmp_path, run_cli, run_cli_expect_error):
    arms = [SyntheticRun("base", {"psnr": 20}, seed) for seed in range(3)]
    write_study(tmp_path, [*arms, SyntheticRun("codec", {"psnr": 30}, is_reference=True)])
    run_cli("report", tmp_path)
    rows = [(row["arm"], row["seed"]) for row in read_rows(tmp_path / "results.csv")]
    assert rows == [("base", "0"), ("base", "1"), ("base", "2"), ("codec", "")]
    record_file = tmp_path / "studies/mine.json"
    record_file.write_text(record_file.read_text().replace('"mine"', '"renamed"'))
    (tmp_path / "figures/own.svg").write_text("mine")
    run_cli("report", tmp_path)
    plots = [f"1-renamed-{plot}.{extension}" for plot in ("horizon", "ranking") for extension in ("pdf", "svg")]
    assert sorted(file.name for file in (tmp_path / "figures").iterdir()) == [*plots, "1-renamed.gif", "own.svg"]
    (tmp_path / "figures" / plots[0]).write_text("edited for the paper")
    assert "has been edited" in run_cli_expect_error("report", tmp_path)


def test_page_shows_the_ranking_plot_once_before_the_tables(tmp_path, run_cli):
    write_study(tmp_path, [SyntheticRun("first", {"psnr": 21}), SyntheticRun("second", {"psnr": 20})])
    run_cli("report", tmp_path)
    page = (tmp_path / "report.html").read_text()
    ranking_url = encode_data_url("ranking.svg", (tmp_path / "figures/1-mine-ranking.svg").read_bytes())
    assert page.count(ranking_url) == page.count('alt="PSNR of each arm') == 1
    assert page.index('class="finding"') < page.index(ranking_url) < page.index("<table")


def test_names_are_escaped_in_every_format(tmp_path, run_cli):
    write_study(
        tmp_path,
        [SyntheticRun(SPECIAL_CHARACTERS, {"psnr": 20}), SyntheticRun("_other", {"psnr": 21})],
        notes=[SPECIAL_CHARACTERS],
        title=SPECIAL_CHARACTERS,
    )
    assert SPECIAL_CHARACTERS in run_cli("report", tmp_path)
    markdown = (tmp_path / "report.md").read_text()
    latex = (tmp_path / "report.tex").read_text()
    assert "<script" not in markdown + latex
    assert r"=cmd$|$$<$script$>$\$\textbackslash{}x\_ {[}b{]}\& & 1 &" in latex
    assert read_rows(tmp_path / "results.csv")[0]["arm"] == "'" + SPECIAL_CHARACTERS
    for plot in ("ranking", "horizon"):
        svg = ElementTree.parse(tmp_path / f"figures/1-mine-{plot}.svg").getroot()
        assert {SPECIAL_CHARACTERS, "_other"} <= set(svg.itertext())
        assert b"/Type3" not in (tmp_path / f"figures/1-mine-{plot}.pdf").read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_with_arbitrary_names(tmp_path, run_cli):
    names = ["λ ≥ 0.5", SPECIAL_CHARACTERS, '[Ünï] ç*--~^%#{ "中" 🙂 \x07', *(f"arm{index}" for index in range(30))]
    accented_and_greek_letters = "".join(map(chr, [*range(0xA0, 0x180), *range(0x391, 0x3CA)]))
    runs = [SyntheticRun(name, {"psnr": 60 - index, "λ_2": index}) for index, name in enumerate(names)]
    write_study(tmp_path, runs, lower_is_better=["λ_2"], changes={"x": accented_and_greek_letters}, title="Δ ≤ 1")
    run_cli("report", tmp_path)
    text = (tmp_path / "report.tex").read_text()
    assert r"Arm & Seeds & PSNR $\uparrow$ & $\lambda$\_2 $\downarrow$ &" in text
    assert r"$\lambda$ $\geq$ 0.5 & 1 & \textbf{60.00}" in text
    preamble = text.splitlines()[0].removeprefix("% Needs ")
    body = r"\begin{document}See \ref{tab:1-mine-scores}, \includegraphics{figures/1-mine-ranking.pdf}\input{report}"
    (tmp_path / "paper.tex").write_text(rf"\documentclass{{article}}{preamble}{body}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout
    assert "Float too large" not in process.stdout
    assert "Missing character" not in (tmp_path / "paper.log").read_text(errors="replace")
    labels = re.findall(r"newlabel\{(.*?)\}", (tmp_path / "paper.aux").read_text())
    assert "tab:1-mine-scores" in labels
    assert len(set(labels)) == len(labels) == text.count(r"\caption")


def test_table_is_split_to_fit_a_narrow_terminal(capsys, monkeypatch):
    monkeypatch.setattr(console, "console", Console(force_terminal=True, color_system=None, width=40, _environ={}))
    values = [f"{value:.6f}" for value in np.arange(8)]
    console.print_result_table(Table("Scores", ["arm", *"abcdefgh"], [["mine", *values]]))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 40
    assert [word for line in lines if "mine" in line for word in line.split()[1:]] == values


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("result.json", '{"format_version": 99}', "format version 99"),
        ("result.json", "{", "not valid JSON"),
        ("videos.npz", "PK", "repeat the command"),
    ],
)
def test_unreadable_result_file_is_named_in_the_error(tmp_path, run_cli_expect_error, name, content, message):
    write_study(tmp_path, [SyntheticRun("base", {"psnr": 20})])
    (tmp_path / "runs/run-0" / name).write_text(content)
    output = run_cli_expect_error("report", tmp_path)
    assert message in output
    assert name in output
