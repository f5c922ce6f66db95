"""Loading of recipes: lookup, `base` inheritance, command-line overrides and validation."""

from collections.abc import Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, get_type_hints

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.yaml_files import parse_yaml, read_yaml
from depth_completion_ros.training.config import Recipe
from depth_completion_ros.utils.validation import parse_config

RECIPE_DIRECTORY = Path(__file__).parent / "recipes"


def list_shipped_recipes() -> list[str]:
    return sorted(path.stem for path in RECIPE_DIRECTORY.glob("*.yaml"))


def load_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Load the shipped recipe or YAML file `name`. Each override is `section.key=value`, in YAML."""
    path = _find_recipe(str(name), Path())
    values = {"out": f"runs/{path.stem}", **_read_with_bases(path, ())}
    for override in overrides:
        values = _merge_recursively(values, _parse_override(override))
    return parse_config(Recipe, values)


def _find_recipe(name: str, directory: Path) -> Path:
    for path in (directory / name, RECIPE_DIRECTORY / f"{name}.yaml"):
        if path.is_file():
            return path.resolve()
    raise InputError(f"no recipe {name}: specify a YAML file or one of {', '.join(list_shipped_recipes())}")


def _read_with_bases(path: Path, visited: tuple[Path, ...]) -> dict[str, Any]:
    if path in visited:
        raise InputError(f"{path} is its own base: remove a `base` line")
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a recipe: it must be a YAML mapping")
    if (base := values.pop("base", None)) is None:
        return values
    inherited = _read_with_bases(_find_recipe(str(base), path.parent), (*visited, path))
    return _merge_recursively(inherited, values)


def _parse_override(override: str) -> dict[str, Any]:
    key, separator, text = override.partition("=")
    if not key or not separator:
        raise InputError(f"an override is key=value, such as optimiser.lr=1e-4, not {override!r}")
    annotation: Any = Recipe
    for name in key.split("."):
        annotation = get_type_hints(annotation).get(name) if is_dataclass(annotation) else None
    # A string field is not parsed as YAML, which would convert a path such as 0001 or `a: b`.
    value: Any = text if annotation is str else parse_yaml(text)
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def _merge_recursively(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        is_nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merge_recursively(merged[key], value) if is_nested else value
    return merged
