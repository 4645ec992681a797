"""Reading and writing of settings (YAML) and stored records (JSON)."""

import json
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from prostate_mil.errors import InputError
from prostate_mil.utils.files import write_text


class FrozenModel(BaseModel):
    """Base class of settings and stored records. It is immutable and rejects unknown keys.

    A field whose stored key differs from its Python name declares that key as its alias.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
    )


def read_settings[R: FrozenModel](model_class: type[R], path: Path | str | None, **flags: Any) -> R:
    """Return the settings in the YAML file at `path`, overridden by the `flags` that are not None.

    Raises:
        InputError: The file is unreadable, or a setting is unknown or invalid.
    """
    flag_values = {name: value for name, value in flags.items() if value is not None}
    return validate_values(model_class, read_yaml(path) | flag_values, "Invalid settings")


def read_yaml(path: Path | str | None) -> dict[str, Any]:
    """Return the mapping in the YAML file at `path`, or an empty one if `path` is None."""
    try:
        file_values = (yaml.safe_load(Path(path).read_bytes()) if path else None) or {}
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read the settings in {path}: {error}") from error
    if not isinstance(file_values, dict):
        raise InputError(f"{path} must hold `name: value` lines.")
    return {str(name): value for name, value in file_values.items()}


def read_record[R: FrozenModel](model_class: type[R], path: Path) -> R:
    """Return the JSON record at `path`.

    Raises:
        InputError: The file is unreadable or corrupt, or has a newer `format_version`.
    """
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    version_field = model_class.model_fields.get("format_version")
    version = values.get("format_version") if isinstance(values, dict) else None
    if version_field and isinstance(version, int) and version > version_field.default:
        raise InputError(
            f"{path} has format version {version}, and this prostate-mil reads up to version "
            f"{version_field.default}. Upgrade prostate-mil."
        )
    return validate_values(model_class, values, f"{path} is corrupt")


def write_record(record: FrozenModel, path: Path) -> None:
    """Write `record` to `path` atomically, as JSON."""
    write_text(record.model_dump_json(indent=2) + "\n", path)


def validate_values[R: FrozenModel](model_class: type[R], values: Any, error_prefix: str) -> R:
    """Return `values` as a `model_class`, or raise `InputError` that starts with `error_prefix`."""
    try:
        return model_class.model_validate(values)
    except ValidationError as error:
        messages = []
        for detail in error.errors():
            is_unknown = detail["type"] == "extra_forbidden"
            message = "no such key" if is_unknown else detail["msg"].removeprefix("Value error, ")
            messages.append(": ".join([*map(str, detail["loc"]), message]))
        raise InputError(f"{error_prefix}: {'; '.join(messages)}.") from None
