"""Expansion of user-supplied paths."""

import os
from pathlib import Path


def expand_home(path: Path | str) -> Path:
    """Expand a leading ~ in `path`. An unknown ~user is left unchanged, where `Path.expanduser` raises."""
    return Path(os.path.expanduser(path))
