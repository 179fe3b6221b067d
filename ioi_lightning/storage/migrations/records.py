"""Migrations of JSON and YAML records. Each function upgrades one kind of record by one format version."""

from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

Content = dict[str, Any]

UNRECORDED_BACKBONE_NOTE = (
    "The backbone has no record of its training episodes. If it was pre-trained or adapted on this data, the test "
    "episodes may be among them, which would overestimate the scores."
)

_VERSION_1_COLUMNS: dict[str, Content] = {
    "ssim": {"digits": 3},
    "lpips": {"better": "lower", "digits": 3},
    "fvd_i3d": {"better": "lower", "digits": 1},
    "fvd_dinov2": {"better": "lower", "digits": 1},
    "strred": {"better": "lower", "digits": 1},
}


def migrate_record(kind: str, content: Content, version: int) -> Content:
    """Upgrade ``content``, a record of ``kind`` in format ``version``, to the current format.

    A new field with a default value needs no migration.
    """
    for source_version, migrations in _MIGRATIONS.items():
        if source_version >= version and kind in migrations:
            content = migrations[kind](content)
    return content


def _rename_keys(content: Content, new_keys: Mapping[str, str]) -> Content:
    return {new_keys.get(key, key): value for key, value in content.items()}


def _drop_rig_path(content: Content) -> Content:
    arguments = {key: value for key, value in content["arguments"].items() if key != "rig"}
    return content | {"arguments": arguments}


def _add_metric_columns(content: Content) -> Content:
    columns = {name: _VERSION_1_COLUMNS.get(name, {"digits": 2}) for name in content["metrics"]}
    return content | {"columns": columns}


def _add_clip_groups(content: Content) -> Content:
    return content | {"group": content["episode"], "recording": [""] * len(content["episode"])}


def _rename_model_keys(content: Content) -> Content:
    return content | {"arguments": _rename_keys(content["arguments"], {"half": "use_bfloat16"})}


def _rename_split_keys(content: Content) -> Content:
    return content | {"members": [_rename_keys(member, {"marks": "digests"}) for member in content["members"]]}


def _rename_search_keys(content: Content) -> Content:
    return _rename_keys(content, {"ground": "provenance", "settings": "settings_digest"})


def _upgrade_run(content: Content) -> Content:
    """Rename keys, and add a note if the run used a local backbone, whose training episodes were not recorded."""
    content = _rename_keys(content, {"circumstances": "data_summary", "code": "identity"})
    backbone = content.get("config", {}).get("backbone", {}).get("pretrained")
    if backbone and PurePath(backbone).is_absolute():
        content["notes"] = [*content.get("notes", ()), UNRECORDED_BACKBONE_NOTE]
    return content


_MIGRATIONS: dict[int, dict[str, Callable[[Content], Content]]] = {
    1: {"model": _drop_rig_path, "result": _add_metric_columns, "clips": _add_clip_groups},
    2: {"model": _rename_model_keys, "split": _rename_split_keys, "tuned": _rename_search_keys, "run": _upgrade_run},
}
"""By the version that they read, and by ``Record.KIND``."""
