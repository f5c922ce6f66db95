"""`depth-completion train`."""

import json
import time
from typing import Annotated

from typer import Argument, Option

from depth_completion_ros.cli.terminal import print_lines
from depth_completion_ros.training.recipe import load_recipe

MIN_IMPROVEMENT = 0.02
"""A smaller relative improvement is within the variation between choices of validation frames."""


def command(
    recipe: Annotated[str, Argument(help="A shipped recipe, such as `finetune`, or a YAML file.")],
    overrides: Annotated[
        list[str] | None, Argument(help="Recipe overrides: `data.root=DIR out=DIR`.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue from the last checkpoint in `out`.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Train or fine-tune a network. For several GPUs, start it with `torchrun -m depth_completion_ros`."""
    started_s = time.monotonic()  # the time budget includes importing torch
    config = load_recipe(recipe, overrides or ())

    from depth_completion_ros.training.trainer import format_metrics, train_network

    summary = train_network(config, resume, started_s)
    if summary is None:
        return
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    for stage in ("before", "after"):
        if stage in summary:  # mean errors overstate the improvement, so a median is shown alone
            print(f"held-out error {stage + ':':7} {format_metrics(summary[stage], 'median_mm')}")
    before_mm, after_mm = (summary.get(stage, {}).get("median_mm") for stage in ("before", "after"))
    if before_mm and after_mm:
        improvement = 1 - after_mm / before_mm
        is_significant = improvement >= MIN_IMPROVEMENT
        print_lines(
            f"that is {improvement:.0%} less" if is_significant else f"no clear gain: keep {config.init}"
        )
    print_lines(f"{summary['steps']} steps in {summary['seconds']:.0f} s; wrote {summary['model']}")
