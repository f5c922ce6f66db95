"""Reading YAML and other small text files, including OpenCV's YAML dialect."""

import os
import re
import stat
from pathlib import Path
from typing import Any

import yaml

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.paths import expand_home
from depth_completion_ros.utils.limits import MAX_TEXT_BYTES

_OPENCV_HEADER = re.compile(r"^%YAML[: ].*$", re.MULTILINE)


class _YamlLoader(yaml.SafeLoader):
    """The safe loader, with YAML 1.2's numbers and OpenCV's tags, that rejects duplicate keys."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen_keys:
                    problem = f"the key {key.value!r} is given twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen_keys.add(key.value)
        return super().construct_mapping(node, deep)


_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(?:(?:\d+\.?\d*|\.\d+)[eE][-+]?\d+|\.\d+)$"),
    list("-+.0123456789"),
)
_YamlLoader.add_multi_constructor(
    "tag:yaml.org,2002:opencv-", lambda loader, _, node: loader.construct_mapping(node, deep=True)
)


def _open_nonblocking(path: str, flags: int) -> int:
    """Open `path` without blocking on a FIFO that has no writer. Character devices are rejected."""
    if stat.S_ISCHR(os.stat(path).st_mode):
        raise OSError(None, "it is a device")
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


def read_text(path: str | Path) -> str:
    """Read a UTF-8 file of at most MAX_TEXT_BYTES. Strips the BOM, and normalizes newlines and spaces."""
    try:
        with open(expand_home(path), encoding="utf-8-sig", opener=_open_nonblocking) as file:
            text = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}; check the path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from error
    except ValueError as error:
        raise InputError(f"Cannot read {path!r}: {error}; check the path.") from error
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file.")
    return text.replace("\xa0", " ")


def parse_yaml(text: str, name: str = "The text") -> Any:
    """Parse one YAML document into built-in types. `name` identifies `text` in error messages."""
    text = _OPENCV_HEADER.sub("", text.removeprefix("\ufeff"))
    try:
        documents = [document for document in yaml.load_all(text, _YamlLoader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "indent with spaces, not tabs" if "'\\t'" in str(error.problem) else "correct it"
        raise InputError(f"{name} is not valid YAML{line}: {error.problem}; {fix}.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid YAML: {str(error).splitlines()[0]}.") from error
    if len(documents) > 1:
        raise InputError(f"{name} contains {len(documents)} YAML documents; keep one.")
    return documents[0] if documents else None


def read_yaml(path: str | Path) -> Any:
    """Read a YAML file into built-in types. Returns None for an empty file."""
    return parse_yaml(read_text(path), str(path))
