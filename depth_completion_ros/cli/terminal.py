"""Printing a command's results on stdout."""

import json
from dataclasses import asdict
from typing import Any

from depth_completion_ros.utils.text import escape_control_characters

INTERRUPTED_EXIT_CODE = 130


def print_lines(*lines: str) -> None:
    """Print `lines`, escaping the control characters of user-supplied paths, topics and frame ids."""
    print(*map(escape_control_characters, lines), sep="\n")


def print_json(summary: Any) -> None:
    """Print the dataclass `summary` as one JSON object."""
    print(json.dumps(asdict(summary), indent=2))


def format_drop_summary(drops: dict[str, int], corrupt_message_count: int) -> str:
    """Describe the dropped clouds by cause, and the corrupt messages. Each sentence starts with a space."""
    causes = ", ".join(f"{count} {cause}" for cause, count in drops.items())
    text = f" Dropped {sum(drops.values())} cloud(s): {causes}." if drops else ""
    return text + (f" Skipped {corrupt_message_count} corrupt message(s)." if corrupt_message_count else "")
