"""Validation of user settings with pydantic, with one-line error messages."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import is_dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from depth_completion_ros.errors import InputError

_FIXES_BY_ERROR_TYPE = {
    "missing": "it has too few items",
    "string_type": "put text in quotes",
    "tuple_type": "input should be a list",
}


class ValidatedModel(BaseModel):
    """An immutable pydantic model that raises InputError for an unknown or invalid field."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, protected_namespaces=())

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            details, fields = error.errors()[0], type(self).model_fields
            if isinstance(validator_error := details.get("ctx", {}).get("error"), InputError):
                raise validator_error from None
            name = str(details["loc"][0])
            if name not in fields:
                raise InputError(f"there is no setting {name}", f"choose from {', '.join(fields)}.") from None
            raise InputError(f"{name} is {values.get(name)!r}", _format_fix(fields[name])) from None


def get_choices(field: FieldInfo) -> tuple[str, ...]:
    """Return the values of a `Literal` field, or () for any other field."""
    return get_args(field.annotation) if get_origin(field.annotation) is Literal else ()


def get_range(field: FieldInfo) -> tuple[float, ...]:
    """Return the field's inclusive (minimum, maximum), or () for an unbounded field."""
    return tuple(getattr(bound, op) for op in ("ge", "le") for bound in field.metadata if hasattr(bound, op))


def _format_fix(field: FieldInfo) -> str:
    if choices := get_choices(field):
        return f"choose one of {', '.join(choices)}."
    if bounds := get_range(field):
        type_name = "whole number" if field.annotation is int else "number"
        return f"give a {type_name} from {bounds[0]:g} to {bounds[1]:g}."
    type_names: dict[object, str] = {bool: "true or false", str: "text"}
    return f"give {type_names.get(field.annotation, 'a list')}."


def parse_config(annotation: Any, value: Any, key: str = "") -> Any:
    """Convert `value`, parsed from YAML or JSON, to the dataclass or field type `annotation`.

    Validation is strict: a string or a bool is not a number. Raises InputError naming `key`, the dotted
    path of `value` in the user's file.
    """
    if isinstance(annotation, type) and is_dataclass(annotation):
        if not isinstance(value, Mapping):
            raise InputError(f"{key or 'the file'} is {value!r}", "input should be a mapping")
        fields = get_type_hints(annotation, include_extras=True)
        reject_unknown_keys(value, fields, key)
        return annotation(**{k: parse_config(fields[k], v, _join_keys(key, k)) for k, v in value.items()})
    if value is None and annotation is str:  # YAML parses a key without a value as None
        return ""
    try:
        return _get_type_adapter(annotation).validate_python(_normalize_yaml(value))
    except ValidationError as error:
        details = error.errors()[0]
        if isinstance(value, Mapping) and details["loc"]:
            key, value = _join_keys(key, details["loc"][0]), details["input"]
        message = details["msg"].removeprefix("Value error, ").replace(" after validation", "")
        fix = _FIXES_BY_ERROR_TYPE.get(details["type"], message[0].lower() + message[1:])
        raise InputError(f"{key} is {value!r}", fix) from None


def reject_unknown_keys(names: Iterable[str], known_names: Collection[str], key: str) -> None:
    """Raise InputError, with the closest match, if the section `key` has a name outside `known_names`."""
    if unknown := [name for name in names if name not in known_names]:
        matches = [_join_keys(key, name) for name in get_close_matches(str(unknown[0]), known_names, n=1)]
        fix = f"did you mean {matches[0]}?" if matches else f"known keys: {', '.join(known_names)}"
        raise InputError(f"unknown key {_join_keys(key, unknown[0])}", fix)


@cache
def _get_type_adapter(annotation: Any) -> TypeAdapter:
    return TypeAdapter(annotation, config=ConfigDict(strict=True, allow_inf_nan=False))


def _normalize_yaml(value: Any) -> Any:
    """Convert lists to tuples, integral floats such as 1e4 to int, and keys and dates to str."""
    if isinstance(value, Mapping):
        return {str(name): _normalize_yaml(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_normalize_yaml, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int | float | None) else str(value)


def _join_keys(key: str, name: object) -> str:
    return f"{key}.{name}" if key else str(name)
