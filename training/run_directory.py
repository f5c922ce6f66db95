"""The output directory of a training run, and the resumable state in it: one safetensors file."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.atomic_files import write_atomically
from depth_completion_ros.io.output import is_absent_or_empty, lock_directory
from depth_completion_ros.io.paths import expand_home
from depth_completion_ros.models.guidance.guidenet import infer_squeeze_ratio
from depth_completion_ros.training.config import Recipe
from depth_completion_ros.training.networks import parse_network_options
from depth_completion_ros.training.step import TrainStep

FORMAT = "depth-completion-training-state/1"
_RUNTIME_KEYS = ("out", "device", "speed.", "log.", "validation.frames", "validation.times", "data.workers")
"""Prefixes of the recipe keys that may change on resume, since they do not affect the trained weights."""
_PATH_KEYS = ("data.root", "data.raw", "data.mixture.root", "validation.root")
"""These may change too, since data can be moved. The trainer checks that the frame count is unchanged."""


class RunDirectory:
    def __init__(self, path: str) -> None:
        self.path = expand_home(path)
        self.recipe_path = self.path / "recipe.yaml"
        self.state_path = self.path / "state.safetensors"
        self.model_path = self.path / "model.safetensors"
        self.summary_path = self.path / "summary.json"

    def check_contents(self, resume: bool) -> None:
        """Raise InputError if the run would overwrite files that it cannot resume from."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file: choose another directory with out=DIR")
        if is_absent_or_empty(self.path):
            return
        if not resume:
            raise InputError(f"{self.path} is not empty: add --resume to continue, or choose another out=DIR")
        if not self.state_path.exists() and (self.model_path.exists() or not self._has_generated_recipe()):
            raise InputError(f"{self.path} has no state.safetensors to resume from: choose another out=DIR")

    @contextmanager
    def acquire_lock(self, recipe: Recipe, resume: bool) -> Iterator[None]:
        """Create and lock the directory, and write `recipe` to it unless it has a user's recipe.yaml."""
        with ExitStack() as stack:
            try:
                stack.enter_context(lock_directory(self.path))
                self.check_contents(resume)  # another run may have written here since the first check
                if not self.recipe_path.exists() or self._has_generated_recipe():
                    write_atomically(self.recipe_path, _dump_yaml(dataclasses.asdict(recipe)), durable=True)
            except OSError as error:
                raise InputError(f"cannot write to {self.path}: {error.strerror}") from error
            yield

    def save_state(self, train_step: TrainStep, recipe: Recipe, position: dict[str, Any]) -> None:
        """Write the weights, their moving average, the optimizer state, `recipe` and `position`."""
        tensors = {f"network/{name}": value for name, value in train_step.network.state_dict().items()}
        tensors |= {f"average/{name}": value for name, value in train_step.average.items()}
        tensors |= {f"optimiser/{name}": value for name, value in train_step.optimizer.get_state().items()}
        settings = json.dumps(_flatten_recipe(recipe))
        metadata = {"format": FORMAT, "recipe": settings, "position": json.dumps(position)}
        tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
        write_atomically(self.state_path, save(tensors, metadata), durable=True)

    def _has_generated_recipe(self) -> bool:
        """Whether recipe.yaml was written by a run, and not written or edited by the user."""
        try:
            content = self.recipe_path.read_bytes()
            values = yaml.safe_load(content)
        except (OSError, yaml.YAMLError):
            return False
        return isinstance(values, dict) and {"task", "log"} <= values.keys() and content == _dump_yaml(values)


def _dump_yaml(values: dict[str, Any]) -> bytes:
    return yaml.safe_dump(values, sort_keys=False).encode()


class TrainingState(NamedTuple):
    tensors: dict[str, dict[str, Tensor]]
    """By group (network, average, optimiser), then by name."""
    position: dict[str, Any]
    """`step`, `budget_used`, `seconds`, and the summary so far as `record`."""

    def restore_into(self, train_step: TrainStep) -> None:
        train_step.network.load_state_dict(self.tensors["network"])
        for name, value in self.tensors["average"].items():
            train_step.average[name].copy_(value)
        train_step.optimizer.load_state(self.tensors["optimiser"])

    def adapt_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with the `model.squeeze` that the stored weights have, which may differ."""
        if "squeeze" not in recipe.model:
            return recipe
        shapes = {name: list(value.shape) for name, value in self.tensors["network"].items()}
        squeeze = infer_squeeze_ratio(parse_network_options(recipe)["squeeze"], shapes)
        return dataclasses.replace(recipe, model={**recipe.model, "squeeze": squeeze})


def load_state(path: Path, recipe: Recipe) -> TrainingState:
    """Read the state at `path`. Raises InputError if it is corrupt or incompatible with `recipe`."""
    tensors: dict[str, dict[str, Tensor]] = {"network": {}, "average": {}, "optimiser": {}}
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise InputError(f"{path} is not a training state of format {FORMAT}")
            for key in list(file.keys()):
                group, name = key.split("/", 1)
                tensors[group][name] = file.get_tensor(key)
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot resume from {path}: {error}") from error
    current = _flatten_recipe(recipe)
    # A key that the stored recipe lacks had its default value in that run.
    saved = {k: v for k, v in _flatten_recipe(Recipe(loss=recipe.loss)).items() if not k.startswith("loss.")}
    saved |= json.loads(metadata["recipe"])
    for key in sorted(saved.keys() | current.keys()):
        if saved.get(key) != current.get(key) and not key.startswith(_RUNTIME_KEYS + _PATH_KEYS):
            raise InputError(
                f"cannot resume with {key}={current.get(key)}: the run had {saved.get(key)}; "
                f"pass {path.with_name('recipe.yaml')} as the recipe to keep its settings, "
                "or start a new run with init=<its model.safetensors>"
            )
    return TrainingState(tensors, json.loads(metadata["position"]))


def _flatten_recipe(recipe: Recipe) -> dict[str, Any]:
    """Convert `recipe` to dotted keys with JSON values."""
    return dict(_flatten_section(json.loads(json.dumps(dataclasses.asdict(recipe)))))


def _flatten_section(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten_section(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
