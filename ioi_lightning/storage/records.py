"""Typed JSON records. Each stores its format version, and an older one is migrated when it is read."""

import contextlib
import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ioi_lightning.errors import InputError
from ioi_lightning.runtime.files import require_file
from ioi_lightning.storage.atomic import write_text
from ioi_lightning.storage.migrations.records import migrate_record

FORMAT_VERSION = 3
"""The version of the checkpoints, exports, results, studies and searches that this release writes."""


def check_version(content: Any, location: object) -> int:
    """Return the format version of ``content``. Raise ``InputError`` if it has none, or one of a later release."""
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise InputError(
            f"{location} has no format version, so ioi-lightning did not write it. Move it, or check the path."
        )
    if version > FORMAT_VERSION:
        raise InputError(f"{location} has format version {version}; this release reads {FORMAT_VERSION}. Upgrade.")
    return version


class FrozenModel(BaseModel):
    """An immutable pydantic model for data that this package writes. Unknown keys are ignored."""

    model_config = ConfigDict(frozen=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy in which the fields in ``changes`` are replaced, without validation."""
        return self.model_copy(update=changes)


class Record(FrozenModel):
    """The content of one versioned JSON file. Every read error is an ``InputError`` that names the file."""

    KIND: ClassVar[str] = ""
    """Selects the record's migrations in ``migrations.records``."""
    REPAIR_HINT: ClassVar[str] = "Restore it from a copy."
    """The remedy in the error for a damaged file."""

    @classmethod
    def from_dict(cls, content: Any, location: object) -> Self:
        """Migrate and validate ``content``, which was read from ``location``."""
        version = check_version(content, location)
        try:
            return cls.model_validate(migrate_record(cls.KIND, content, version))
        except ValidationError, KeyError, TypeError, AttributeError:
            cause = "some of its fields are missing or invalid"
            raise InputError(f"{location} is damaged: {cause}. {cls.REPAIR_HINT}") from None

    @classmethod
    def from_bytes(cls, text: bytes, location: object) -> Self:
        """Parse the JSON ``text``, which was read from ``location``."""
        try:
            content = json.loads(text)
        except ValueError:
            raise InputError(f"{location} is damaged: it is not valid JSON. {cls.REPAIR_HINT}") from None
        return cls.from_dict(content, location)

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the record from the file ``path``."""
        if not path.is_file() or not path.stat().st_size:
            raise InputError(f"{path} is missing or empty. {cls.REPAIR_HINT}")
        return cls.from_bytes(require_file(path).read_bytes(), path)

    @classmethod
    def read_if_present(cls, path: Path) -> Self | None:
        """Read the record, or return None if ``path`` does not exist or holds another program's JSON."""
        if not path.is_file():
            return None
        with contextlib.suppress(ValueError):
            content = json.loads(path.read_bytes())
            if not isinstance(content, dict) or "format_version" not in content:
                return None
        return cls.read(path)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and the format version."""
        return {"format_version": FORMAT_VERSION, **self.model_dump()}

    def to_json(self) -> str:
        """Serialize ``to_dict()``."""
        return json.dumps(self.to_dict())

    def write(self, path: Path) -> None:
        """Write the record to ``path`` atomically."""
        write_text(path, self.to_json())
