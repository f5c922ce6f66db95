"""Detection of saliency checkpoints. This module needs no timm."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

FORMAT = "depth-completion-saliency/1"


def is_saliency_checkpoint(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("format") == FORMAT
    except (OSError, SafetensorError):
        return False
