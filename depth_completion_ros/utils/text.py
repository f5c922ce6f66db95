"""Escaping of frame ids, topics and paths for terminals and spreadsheets."""

import re

# Control characters, line separators, bidirectional overrides, and the surrogates of a non-UTF-8 path.
_CONTROL_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Return `text` as one line, with control characters replaced by escapes such as \\x1b and \\n."""
    return _CONTROL_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_csv_cell(text: str) -> str:
    """Escape `text`, and prefix an apostrophe if a spreadsheet could evaluate it as a formula."""
    cell = escape_control_characters(text)
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@", "'")) else cell
