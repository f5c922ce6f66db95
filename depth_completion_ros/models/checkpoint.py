"""A checkpoint is one safetensors file with its architecture, preprocessing, license and checksum."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.atomic_files import write_atomically
from depth_completion_ros.io.paths import expand_home
from depth_completion_ros.models.config import NetworkConfig
from depth_completion_ros.models.guidance.guidenet import infer_squeeze_ratio
from depth_completion_ros.models.network import DepthNetwork

FORMAT_VERSION = 2
"""Format 1 lacks the license and the checksum, and is otherwise the same."""
PREPROCESSING = {"image": "rgb, 0 to 1", "depth": "metres, 0 for no return", "prefill": "push-pull and rings"}
WEIGHTS = Path(__file__).parent.parent / "weights"


def list_shipped_models() -> list[str]:
    """Return the names of the weights that are installed with the package."""
    return sorted(path.stem for path in WEIGHTS.glob("*.safetensors"))


def save_checkpoint(
    network: DepthNetwork, path: str | Path, half: bool = False, notes: Mapping[str, Any] | None = None
) -> None:
    """Write `network` to `path` atomically. `notes` is any JSON-serializable metadata, such as the recipe.

    `half` stores the weights as fp16. Batch norm statistics stay fp32, since a variance can exceed 65,504.
    """
    half_parameters = dict(network.named_parameters()) if half else {}
    tensors = {
        name: (tensor.half() if name in half_parameters else tensor).cpu().contiguous()
        for name, tensor in network.state_dict().items()
    }
    _require_finite(tensors, path)
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "architecture": json.dumps(asdict(network.config)),
        "preprocessing": json.dumps(PREPROCESSING),
        "notes": json.dumps(dict(notes or {})),
        "licence": network.licence,
    }
    metadata["sha256"] = _compute_checksum(tensors, metadata)
    write_atomically(Path(path), save(tensors, metadata))


def load_checkpoint(model: str | Path) -> DepthNetwork:
    """Load `model`, a shipped name or a checkpoint path, as an fp32 network in eval mode."""
    path = WEIGHTS / f"{model}.safetensors" if model in list_shipped_models() else expand_home(model)
    if not path.is_file():
        names = ", ".join([*list_shipped_models(), "classical"])
        raise InputError(f"model {str(model)!r} is neither a checkpoint file nor one of {names}")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            config = _read_config(metadata, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, OSError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is not a readable safetensors checkpoint: {error}") from error
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    config = replace(config, squeeze=infer_squeeze_ratio(config.squeeze, shapes))
    # Compare shapes on the meta device first, so that an incorrect architecture entry allocates nothing.
    with torch.device("meta"):
        expected = DepthNetwork(config).state_dict()
    for name in sorted(expected.keys() | tensors.keys()):
        if name not in tensors or name not in expected or tensors[name].shape != expected[name].shape:
            raise InputError(f"{path} does not match the architecture that it declares, at tensor {name!r}")
    _require_finite(tensors, path)
    _verify_integrity(tensors, metadata, path)
    with torch.random.fork_rng(devices=[]):
        network = DepthNetwork(config)
    network.load_state_dict(tensors)
    network.licence = metadata.get("licence", "")
    return network.eval()


def _compute_checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    """Hash the tensors, architecture, preprocessing and license. The notes are excluded, so are editable."""
    keys = ("architecture", "preprocessing", "licence")
    digest = hashlib.sha256(json.dumps([metadata.get(key) for key in keys]).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def _verify_integrity(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str], path: Path) -> None:
    if metadata["format_version"] == "1" and "sha256" not in metadata:
        # Without a checksum, an all-zero convolution weight still indicates a truncated download.
        is_intact = all(tensor.any() for tensor in tensors.values() if tensor.ndim == 4)
    else:
        is_intact = metadata.get("sha256") == _compute_checksum(tensors, metadata)
    if not is_intact:
        raise InputError(f"{path} is corrupt: it failed the integrity check. Copy or download it again")


def _read_config(metadata: Mapping[str, str], path: Path) -> NetworkConfig:
    if not {"format_version", "architecture", "preprocessing"} <= metadata.keys():
        raise InputError(f"{path} is not a depth checkpoint: it lacks the metadata that `train` writes")
    if metadata["format_version"] not in ("1", str(FORMAT_VERSION)):
        fix = f"this release reads 1 to {FORMAT_VERSION}; upgrade depth_completion_ros"
        raise InputError(f"{path} has format version {metadata['format_version']!r} and {fix}")
    if json.loads(metadata["preprocessing"]) != PREPROCESSING:
        raise InputError(f"{path} was trained with preprocessing that this release does not have")
    options = json.loads(metadata["architecture"])
    if not isinstance(options, dict):
        raise InputError(f"{path} has a corrupt architecture entry")
    return NetworkConfig.from_options(options)


def _require_finite(tensors: Mapping[str, torch.Tensor], path: str | Path) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{path}: tensor {name!r} contains values that are not finite")
