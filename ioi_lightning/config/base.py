"""The base class of all settings. It rejects unknown keys, and its errors name the key and the closest valid one."""

from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from ioi_lightning.errors import InputError, make_unknown_name_error


class StrictModel(BaseModel):
    """An immutable pydantic model for input that users write."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True, coerce_numbers_to_str=True
    )

    @classmethod
    def parse(cls, content: Any, location: object, prefix: str = "") -> Self:
        """Validate ``content``, and raise ``InputError`` for the most informative problem in it.

        Args:
            location: The file or flag that ``content`` came from.
            prefix: The dotted key of ``content`` within that file, with a trailing dot.
        """
        try:
            return cls.model_validate(content)
        except ValidationError as failure:
            # A misspelled key is also reported as a missing one. The misspelling is the more useful message.
            error = max(failure.errors(), key=lambda item: (item["type"] == "extra_forbidden", len(item["loc"])))
        path = [str(part) for part in error["loc"]]
        if error["type"] == "extra_forbidden":
            raise cls._make_unknown_key_error(path, location, prefix)
        # Pydantic adds the names of union members and validators to the path.
        key = prefix + ".".join(part for part in path if "[" not in part and "-" not in part)
        if error["type"] == "missing":
            raise InputError(f"{location}: '{key}' is missing. Add it.")
        if error["type"] == "value_error":
            key_prefix = f"{key}: " if key else ""
            raise InputError(f"{location}: {key_prefix}{error['ctx']['error']}")
        raise InputError(f"{location}: {key} is {error['input']!r}. {error['msg']}.")

    @classmethod
    def _make_unknown_key_error(cls, path: list[str], location: object, prefix: str) -> InputError:
        """Suggest the key of the same name in another section, or else the keys of this section."""
        *section_path, name = path
        section_prefix = prefix + "".join(f"{part}." for part in section_path)
        sibling_keys = [section_prefix + field for field in _find_section_class(cls, section_path).model_fields]
        same_name_keys = [prefix + key for key in cls.list_dotted_keys() if key.endswith(f".{name}")]
        return make_unknown_name_error("key", section_prefix + name, same_name_keys or sibling_keys, location)

    @classmethod
    def list_dotted_keys(cls) -> list[str]:
        """Return the key of every setting, such as ``data.split.test``."""
        keys = []
        for name, field in cls.model_fields.items():
            section = _find_section_class(cls, [name])
            if section is field.annotation:
                keys += [f"{name}.{key}" for key in section.list_dotted_keys()]
            else:
                keys.append(name)
        return keys

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as nested JSON-compatible values."""
        return self.model_dump(mode="json")

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy in which the fields in ``changes`` are replaced."""
        return self.model_validate(dict(self) | changes)


def _find_section_class(model: type[StrictModel], path: list[str]) -> type[StrictModel]:
    """Return the settings class at ``path`` in ``model``. List indices and the names of union members are skipped."""
    for name in path:
        annotations: list[Any] = [model.model_fields[name].annotation] if name in model.model_fields else []
        while annotations:
            annotation = annotations.pop()
            annotations += get_args(annotation)
            if not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, StrictModel):
                model = annotation
                break
    return model
