"""Build the report of an output directory from its finished runs, without the dataset or the cache."""

from collections.abc import Iterable, Sequence

from ablations.console import console, print_result_table
from ablations.output_directory import OutputDirectory
from ablations.records import StudyRecord
from ablations.report.results_csv import format_results_csv
from ablations.report.sections import build_leaderboards, build_sections
from experiments.reporting.pages import Section
from experiments.runs.directory import RESULT_FILE, RUN_FILE, VALIDATION_FILE, RunDirectory
from ioi_lightning import __version__
from ioi_lightning.errors import InputError
from ioi_lightning.storage import cache
from ioi_lightning.storage.atomic import write_text
from ioi_lightning.storage.manifest import OutputManifest

FIGURE_PATTERN = "figures/[0-9]*-*"
_REPORT_FILES = ("results.csv", "report.md", "report.tex", "report.html")
_DIGEST_FILE = ".report"
"""Holds a digest of the inputs of the last complete report."""


def open_report_manifest(output_directory: OutputDirectory) -> OutputManifest:
    """Return the directory's manifest. Raise ``InputError`` if the report would overwrite a user's file."""
    manifest = OutputManifest(output_directory.path)
    if (output_directory.path / _DIGEST_FILE).exists():
        manifest.register_existing(*_REPORT_FILES, FIGURE_PATTERN, "runs/comparison/events.out.tfevents.*")
    manifest.check_patterns_writable(*_REPORT_FILES, FIGURE_PATTERN)
    return manifest


def find_report_runs(output_directory: OutputDirectory) -> dict[str, RunDirectory]:
    """Return the directory's runs by id. Raise ``InputError`` if it has none."""
    runs = output_directory.find_runs()
    if not runs:
        raise InputError(f"{output_directory.path} holds no runs. Give the --out directory of 'ioi ablate'.")
    return runs


def write_report(output_directory: OutputDirectory, baseline: str | None = None, only_if_changed: bool = False) -> None:
    """Write the report files, and print each comparison's scores and summary.

    Args:
        output_directory: The directory that holds the runs and receives the report.
        baseline: The arm to compare the others with, instead of each study's baseline.
        only_if_changed: Do not write the files if they are up to date.
    """
    find_report_runs(output_directory)  # Fail before the lock creates a file in a wrong directory.
    with output_directory.get_lock():
        manifest = open_report_manifest(output_directory)
        runs = output_directory.find_runs()
        studies = output_directory.read_studies()
        leaderboards = build_leaderboards(studies, runs, baseline)
        sections = build_sections(leaderboards)
        digest_file = output_directory.path / _DIGEST_FILE
        digest = _compute_input_digest(studies, runs.values(), baseline)
        has_same_inputs = digest_file.exists() and digest_file.read_bytes() == digest.encode()
        is_skipped = only_if_changed and has_same_inputs and all(map(manifest.is_unmodified, _REPORT_FILES))
        if not is_skipped:
            from ablations.report.documents import write_documents

            digest_file.unlink(missing_ok=True)
            manifest.write("results.csv", format_results_csv(runs, studies))
            write_documents(manifest, sections, leaderboards, list(runs.values()))
            write_text(digest_file, digest)
    for section in sections:
        _print_section(section)
    files = f"{', '.join(_REPORT_FILES)} in {output_directory.path}"
    console.print(f"\n{files} are up to date." if is_skipped else f"\nWrote {files}.")
    console.print("For TensorBoard, use its runs directory as --logdir.")


def _print_section(section: Section) -> None:
    console.print(f"\n{section.title}", style="bold underline")
    console.print("\n".join(section.finding), style="bold")
    for table in section.tables[: section.leading_table_count]:
        print_result_table(table)
    for note in section.notes:
        console.print(note, style="dim")


def _compute_input_digest(studies: Sequence[StudyRecord], runs: Iterable[RunDirectory], baseline: str | None) -> str:
    """Hash the report's inputs. Runs are hashed by content, because a retrained run keeps its id."""
    run_states = []
    for run in runs:
        files = [run.path / name for name in (RUN_FILE, RESULT_FILE, VALIDATION_FILE)]
        contents = [file.read_bytes() for file in files if file.exists()]
        run_states.append((run.path.name, run.status, cache.digest_bytes(*contents)))
    return cache.compute_digest([study.to_json() for study in studies], run_states, baseline, __version__)
