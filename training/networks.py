"""Construction of the initial depth network of a recipe."""

from typing import Any

from torch import nn

from depth_completion_ros.errors import InputError
from depth_completion_ros.models.checkpoint import load_checkpoint
from depth_completion_ros.models.config import NetworkConfig
from depth_completion_ros.models.network import DepthNetwork
from depth_completion_ros.models.presets import build_model
from depth_completion_ros.training.config import Recipe

DISTILLED_LEVEL_COUNT = 4


def get_distilled_layers(network: DepthNetwork) -> nn.ModuleList:
    """Return the image encoder's stem and first levels, which the task `encoder` trains."""
    branch = network.image_branch
    return nn.ModuleList([] if branch is None else [branch.stem, *list(branch.down)[:DISTILLED_LEVEL_COUNT]])


def parse_network_options(recipe: Recipe) -> dict[str, Any]:
    """Validate and return the keys of `recipe.model` other than `preset`."""
    options = {key: value for key, value in recipe.model.items() if key != "preset"}
    config = NetworkConfig.from_options(options)
    return {key: getattr(config, key) for key in options}


def build_initial_network(recipe: Recipe) -> DepthNetwork:
    """Load `recipe.init` or initialize randomly, then copy the image encoder of `recipe.encoder`, if set."""
    network = _load_initial_network(recipe) if recipe.init else _build_random_network(recipe)
    licenses = [recipe.licence, network.licence]
    if recipe.encoder:
        distilled = load_checkpoint(recipe.encoder)
        licenses.append(distilled.licence)
        try:
            get_distilled_layers(network).load_state_dict(get_distilled_layers(distilled).state_dict())
        except RuntimeError as error:
            raise InputError(f"encoder={recipe.encoder} has an image encoder of a different shape") from error
    clauses = dict.fromkeys(clause for text in licenses for clause in text.split("; ") if clause)
    network.licence = "; ".join(clauses)  # each distinct clause once, in order
    return network


def _build_random_network(recipe: Recipe) -> DepthNetwork:
    network = build_model(str(recipe.model.get("preset", "default")), **parse_network_options(recipe))
    if not recipe.loss.get("laplace"):
        # No loss trains the error output. With random weights, it would mask random pixels at inference.
        network.head.conv.weight.data[-(network.config.stride**2) :] = 0
    return network


def _load_initial_network(recipe: Recipe) -> DepthNetwork:
    if recipe.init == "classical":
        raise InputError(
            "init=classical has no weights to fine-tune: specify trained weights, such as default"
        )
    network = load_checkpoint(recipe.init)
    for key, value in parse_network_options(recipe).items():
        if getattr(network.config, key) != value:
            raise InputError(
                f"model.{key} differs from init={recipe.init}, which determines the architecture"
            )
    return network
