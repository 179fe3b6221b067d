"""``ioi inspect``: summarizes recordings, validates their episodes, and renders their mappings as a contact sheet."""

import json
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from ablations.cli._data_flags import add_selection_flags
from ablations.cli._flag_types import broadcast_values
from ablations.console import console
from ioi_lightning.config.settings import RecordingSettings
from ioi_lightning.data.inspection import Inspection, inspect_recording
from ioi_lightning.errors import InputError, format_list
from ioi_lightning.recordings.recorded_source import MAPPING_FILE
from ioi_lightning.recordings.selection import MAX_LISTED_EPISODES, check_patterns
from ioi_lightning.storage.manifest import OutputManifest

_MAX_LISTED_NAMES = 8


def add_flags(parser: ArgumentParser) -> None:
    """Add the arguments of ``ioi inspect``."""
    add_flag = parser.add_argument
    add_flag("data", nargs="+", metavar="DATA", help="directories, files or hub ids of the recordings")
    add_flag("--json", action="store_true", help="print the summary as JSON")
    add_flag(
        "--robot",
        metavar="URDF",
        help="draft a mapping for this robot: a URDF or MJCF file, panda or so101 (default: from the robot_type)",
    )
    add_flag("--draft", metavar="FILE.yaml", help="write the draft mapping to this file")
    add_flag(
        "--mapping",
        action="append",
        default=[],
        metavar="FILE",
        help="mapping to validate; pass it once, or once per recording",
    )
    add_flag("--camera", action="append", default=[], metavar="a,b", help="cameras on the contact sheet (default: all)")
    add_flag("--reader", metavar="FILE.py", help="custom reader for the recordings' format")
    add_selection_flags(parser)
    add_flag(
        "--out",
        metavar="FILE.png",
        help="path of the contact sheet (default: contact_sheet.png, written only with --robot or --mapping)",
    )


def run_command(arguments: Namespace) -> int:
    """Print a summary of each recording. Return 2 if any has problems."""
    with_contact_sheet = bool(arguments.robot or arguments.mapping or arguments.out)
    sheet_path = Path(arguments.out or "contact_sheet.png")
    if sheet_path.suffix.lower() not in (".png", ".jpg"):
        raise InputError(f"--out {sheet_path}: the contact sheet's filename must end in .png or .jpg.")
    if with_contact_sheet:
        OutputManifest.for_file(sheet_path).check_writable(sheet_path.name)
    draft_path = _check_draft_path(arguments.draft) if arguments.draft else None
    mappings = broadcast_values(arguments.mapping, len(arguments.data), "--mapping")
    cameras = broadcast_values(arguments.camera, len(arguments.data), "--camera")
    inspections = []
    sheets = []
    selections = []
    for path, mapping, camera in zip(arguments.data, mappings, cameras):
        settings = RecordingSettings.parse({"path": path, "mapping": mapping, "cameras": camera or ()}, path)
        inspection, sheet, selection = inspect_recording(
            settings, arguments.robot, arguments.reader, with_contact_sheet, arguments.include, arguments.exclude
        )
        inspections.append(inspection)
        selections.append(selection)
        if sheet:
            sheets.append(sheet)
    check_patterns(arguments.include, arguments.exclude, selections)
    if draft_path:
        _write_draft(inspections, draft_path)
    if sheets:
        from ioi_lightning.controls.contact_sheet import stack_sheets

        with OutputManifest.for_file(sheet_path).atomic_write(sheet_path.name) as temp_path:
            stack_sheets(sheets).save(temp_path)
    if arguments.json:
        summary = _merge_inspections(inspections)
        if sheets:
            summary["contact_sheet"] = str(sheet_path)
        if draft_path:
            summary["draft_file"] = str(draft_path)
        print(json.dumps(summary, indent=2))
    else:
        _print_inspections(inspections)
        if draft_path:
            console.print(f"Wrote {draft_path}. Verify each inferred value, then pass it as --mapping.")
        if sheets:
            console.print(f"Wrote {sheet_path}. Check that the rendered robot's pose matches the frames.")
        elif not with_contact_sheet and any(inspection.mapping for inspection in inspections):
            console.print("To check the mapping against the video, add --out sheet.png.")
    return 2 if any(inspection.problems for inspection in inspections) else 0


def _check_draft_path(name: str) -> Path:
    path = Path(name).expanduser()
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"--draft {path}: a mapping's name must end in .yaml.")
    try:
        OutputManifest.for_file(path).check_writable(path.name)
    except InputError as error:
        raise InputError(str(error).replace("another --out", "another --draft")) from None
    return path


def _write_draft(inspections: Sequence[Inspection], path: Path) -> None:
    """Write the draft that all ``inspections`` share. Its comments are those for the first recording."""
    drafts = []
    for inspection in inspections:
        if not inspection.draft:
            cause = f"has the mapping {inspection.mapping}" if inspection.mapping else "needs --robot for a draft"
            raise InputError(f"--draft {path}: {inspection.path} {cause}, so there is no draft to write.")
        drafts.append(inspection.draft)
    if any(yaml.safe_load(draft) != yaml.safe_load(drafts[0]) for draft in drafts):
        raise InputError(f"--draft {path}: the recordings have different drafts. Inspect each separately.")
    OutputManifest.for_file(path).write(path.name, f"{drafts[0]}\n")


def _merge_inspections(inspections: Sequence[Inspection]) -> dict[str, Any]:
    """Return the JSON summary. For several recordings it holds totals, and ``recordings`` lists each summary."""
    summaries = [asdict(inspection) for inspection in inspections]
    merged = dict(summaries[0])
    if len(summaries) == 1:
        return merged
    for key in ("episodes", "frames"):
        merged[key] = sum(summary[key] for summary in summaries)
    for key in ("cameras", "calibrated", "notes", "problems"):
        merged[key] = list(dict.fromkeys(item for summary in summaries for item in summary[key]))
    for key in ("splits", "tasks"):
        merged[key] = sum((Counter(getattr(inspection, key)) for inspection in inspections), Counter())
    merged["format"] = ", ".join(dict.fromkeys(summary["format"] for summary in summaries))
    return merged | {"path": [summary["path"] for summary in summaries], "recordings": summaries}


def _print_inspections(inspections: Sequence[Inspection]) -> None:
    if len(inspections) == 1:
        _print_inspection(inspections[0])
        return
    for inspection in inspections:
        console.print(f"\n{inspection.path}", style="bold")
        _print_inspection(inspection)
    totals = _merge_inspections(inspections)
    console.print(f"\nTotal: {totals['episodes']} episodes and {totals['frames']} frames.")


def _print_inspection(inspection: Inspection) -> None:
    properties = {
        "format": inspection.format,
        "episodes": inspection.episodes,
        "frames": f"{inspection.frames}, at {inspection.fps:.4g} fps" if inspection.fps else inspection.frames,
        "cameras": format_list(inspection.cameras, _MAX_LISTED_NAMES),
        "calibrated": format_list(inspection.calibrated, _MAX_LISTED_NAMES),
        "splits": format_list((f"{name} ({count})" for name, count in inspection.splits.items()), _MAX_LISTED_NAMES),
        "tasks": format_list((f"{name} ({count})" for name, count in inspection.tasks.items()), _MAX_LISTED_NAMES),
    }
    for name, value in properties.items():
        console.print(f"{name:<11} {value}")
    console.print("signals, in the first episode")
    for name, signal in inspection.signals.items():
        console.print(f"  {name}: dimension {signal['width']}, range {signal['low']:.4g} to {signal['high']:.4g}")
    for note in inspection.notes:
        console.print(f"Note: {note}")
    for problem in inspection.problems[:MAX_LISTED_EPISODES]:
        console.print(f"Problem: {problem}")
    if unlisted_problems := inspection.problems[MAX_LISTED_EPISODES:]:
        console.print(f"--json lists {len(unlisted_problems)} more problem(s).")
    if inspection.problems:
        console.print("Runs skip unusable episodes unless they are the majority. --exclude ID excludes any episode.")
    if inspection.mapping:
        console.print(f"The mapping is {inspection.mapping}.")
    elif inspection.format == "robotwin":
        console.print(
            "Pass the embodiment's directory as the mapping: --mapping RoboTwin/assets/embodiments/aloha-agilex"
        )
    if inspection.draft:
        hint = f"Verify each inferred value, then save it as {MAPPING_FILE} in the dataset's directory, or use --draft."
        console.print(f"\n# A draft mapping. {hint}\n{inspection.draft}")
