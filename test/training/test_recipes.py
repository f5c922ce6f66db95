import dataclasses
import re
from pathlib import Path

import pytest
import torch
import typer.main
import yaml

from depth_completion_ros.cli.main import build_app
from depth_completion_ros.errors import InputError
from depth_completion_ros.models.presets import PRESETS
from depth_completion_ros.training.recipe import list_shipped_recipes, load_recipe
from depth_completion_ros.training.task import make_task

PAPERS_PAGE = (Path(__file__).parents[2] / "docs" / "papers.md").read_text(encoding="utf-8")
EXPERIMENTS = [command.split() for command in re.findall(r"\| `((?:train|evaluate) [^`]+)`", PAPERS_PAGE)]


@pytest.mark.parametrize("name", list_shipped_recipes())
def test_shipped_recipe_loads_and_round_trips_through_yaml(name, tmp_path):
    recipe = load_recipe(name)
    if recipe.task == "saliency":
        pytest.importorskip("py_sod_metrics")
    make_task(recipe)
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(dataclasses.asdict(recipe)))
    assert load_recipe(tmp_path / "recipe.yaml") == recipe


def test_documented_experiments_load_and_are_distinct():
    networks = set()
    training_commands = [arguments[1:] for arguments in EXPERIMENTS if arguments[0] == "train"]
    for name, *overrides in training_commands:
        recipe = load_recipe(name, overrides)
        if recipe.task == "saliency":
            networks.add(recipe.model["fusion"])
            continue
        options = dict(recipe.model)
        preset = PRESETS[options.pop("preset")]
        networks.add((preset.from_options(dataclasses.asdict(preset) | options), recipe.data.kind))
    assert len(networks) == len(training_commands) >= 40
    evaluate = typer.main.get_command(build_app()).commands["evaluate"]
    for arguments in EXPERIMENTS:
        if arguments[0] == "evaluate":
            assert evaluate.make_context("evaluate", arguments[1:]).params["model"] == "MODEL"


def test_documented_depth_experiments_have_finite_gradients_at_tiny_width():
    tiny_overrides = ["model.widths=[4,4,4,4,4]", "model.guide_widths=[4,4,4,4,4]", "model.stem_width=0"]
    tiny_overrides += [f"model.{branch}encoder_blocks=[0,0,0,0,1]" for branch in ("", "guide_")]
    for _, name, *overrides in (
        arguments for arguments in EXPERIMENTS if arguments[0] == "train" and arguments[1] != "saliency"
    ):
        network = make_task(load_recipe(name, overrides + tiny_overrides)).build_network()
        network(torch.rand(2, 3, 16, 16), 1 + torch.rand(2, 1, 16, 16)).mean().backward()
        assert all(p.grad.isfinite().all() for p in network.depth_branch.parameters()), overrides


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lr=1", "unknown key optimizer; did you mean optimiser"),
        ("model.kernel_size=[3]", "did you mean model.kernel_sizes"),
        ("data.mixture.street=1", "did you mean data.mixture.streets"),
        ("loss.huber=1", "unknown key loss.huber"),
        ("optimiser.lr=fast", "optimiser.lr is 'fast'; .* number"),
        ("optimiser.lr=.nan", "optimiser.lr is nan; .* finite number"),
        ("optimiser.lr=0", "optimiser.lr is 0; .* greater than 0"),
        ("data.batch_size=2.5", "data.batch_size is 2.5; .* integer"),
        ("schedule.steps=true", "schedule.steps is True; .* integer"),
        ("loss.mse=high", "loss.mse is 'high'; .* number"),
        ("data=3", "data is 3; .* mapping"),
        ("data.crop=64", "data.crop is 64; .* list"),
        ("data.crop=[64]", "data.crop is .64.; it has too few items"),
        ("speed.precision=fp8", "'auto', 'bf16' or 'fp32'"),
        ("schedule.epochs=0", "no end"),
        ("loss.mse=0", "no loss"),
        ("data.augment.zoom=2", "data.kind=nyu"),
        ("seed", "key=value"),
    ],
)
def test_invalid_override_error_names_key(override, message):
    with pytest.raises(InputError, match=message):
        make_task(load_recipe("grm-paper", [override]))


def test_user_recipe_inherits_base_and_keeps_paths_as_strings(tmp_path):
    path = tmp_path / "grm-paper.yaml"
    path.write_bytes(b"\xef\xbb\xbfbase: grm-paper\r\noptimiser:\r\n  lr: 3e-4\r\n")
    recipe = load_recipe(path, ["data.root=0001", "out=a: [b]=#c"])
    assert (recipe.optimiser.lr, recipe.optimiser.weight_decay) == (3e-4, 1e-6)
    assert (recipe.data.root, recipe.out) == ("0001", "a: [b]=#c")
    path.write_text("base: grm-paper.yaml")
    with pytest.raises(InputError, match="its own base"):
        load_recipe(path)


def test_recipe_accepts_yaml_exponents_dates_and_empty_values(tmp_path):
    path = tmp_path / "recipe.yaml"
    lines = ["base: finetune", "out: 2024-05-01", "init:", "schedule: {steps: 1e4}"]
    path.write_text("\n".join([*lines, "data: {mixture: {folders: {2011: 1}}}"]))
    recipe = load_recipe(path)
    assert (recipe.out, recipe.init, recipe.schedule.steps) == ("2024-05-01", "", 10_000)
    assert recipe.data.mixture["folders"]["2011"] == 1
