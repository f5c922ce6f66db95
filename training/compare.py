"""Train each guidance module at a small width with the same budget, and tabulate the validation error.

Run it as `python -m depth_completion_ros.training.compare --help`.
"""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from depth_completion_ros.errors import InputError
from depth_completion_ros.training.config import Recipe
from depth_completion_ros.training.datasets import open_dataset
from depth_completion_ros.training.evaluation.baselines import run_ip_basic
from depth_completion_ros.training.evaluation.metrics import average_metrics, compute_metrics
from depth_completion_ros.training.recipe import load_recipe
from depth_completion_ros.training.trainer import train_network

VARIANTS = {
    "no guidance": ["model.guided_levels=[]"],
    "concat": ["model.guidance=concat"],
    "GuideNet": ["model.guidance=guidenet"],
    "DGDF-A": ["model.guidance=dgdf-a"],
    "DGDF-B": ["model.guidance=dgdf-b"],
    "GRM without the wavelet": ["model.guidance=grm", "model.wavelet_gating=false"],
    "GRM": ["model.guidance=grm"],
}


def compare_guidance(out: Path, overrides: list[str], seed_count: int, job_count: int) -> dict[str, Any]:
    """Train each variant with `seed_count` seeds, and return the summaries. Runs in `out` are resumed."""
    recipes = {
        (name, seed): load_recipe(
            "comparison", [*overrides, *options, f"seed={seed}", f"out={out / name.replace(' ', '-')}-{seed}"]
        )
        for name, options in VARIANTS.items()
        for seed in range(seed_count)
    }
    recipe = next(iter(recipes.values()))
    dataset = open_dataset(recipe.validation.root or recipe.data.root, "val", raw=recipe.data.raw)
    dataset = dataset.subsample_frames(recipe.validation.frames)
    summaries = dict(zip(recipes, _train_in_parallel(list(recipes.values()), job_count), strict=True))
    runs = {name: [summaries[name, seed] for seed in range(seed_count)] for name in VARIANTS}
    samples = map(dataset.read_sample, range(len(dataset)))
    baseline = average_metrics(
        compute_metrics(dataset.kind, run_ip_basic(s.sparse), s.target) for s in samples
    )
    return {"format": 1, **dataset.summary, "IP-Basic": baseline, "runs": runs}


def _train_in_parallel(recipes: list[Recipe], job_count: int) -> list[dict[str, Any] | None]:
    resume_training = partial(train_network, resume=True)
    if job_count == 1:
        return list(map(resume_training, recipes))
    thread_count = max(1, torch.get_num_threads() // job_count)
    context = multiprocessing.get_context("spawn")  # CUDA cannot be used after a fork
    with ProcessPoolExecutor(job_count, context, torch.set_num_threads, (thread_count,)) as executor:
        return list(executor.map(resume_training, recipes))


def format_markdown(comparison: dict[str, Any]) -> str:
    """Format the result of `compare_guidance` as a Markdown table."""
    metric_names = list(comparison["IP-Basic"])[:2]
    rows = [["Guidance", "Parameters", "Steps", *(f"{name}, by seed" for name in metric_names)], ["---"] * 5]
    for name, runs in comparison["runs"].items():
        cells = [", ".join(f"{run['after'][metric]:.4g}" for run in runs) for metric in metric_names]
        steps = ", ".join(str(run["steps"]) for run in runs)
        rows.append([name, f"{runs[0]['parameters']:,}", steps, *cells])
    rows.append(["IP-Basic", "", "", *(f"{comparison['IP-Basic'][metric]:.4g}" for metric in metric_names)])
    caption = f"{comparison['data']}: {comparison['frames']} frames, {comparison['crop']}\n"
    return "\n".join([caption, *(f"| {' | '.join(row)} |" for row in rows)])


def command(
    overrides: Annotated[list[str], typer.Argument(help="Recipe overrides, such as data.root=DIR.")],
    out: Annotated[Path, typer.Option(help="Output directory of the runs.")] = Path("runs/comparison"),
    seeds: Annotated[int, typer.Option(min=1)] = 2,
    jobs: Annotated[int, typer.Option(min=1, help="Number of parallel runs.")] = 1,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Compare the guidance modules on the same backbone, with the recipe `comparison`."""
    try:
        comparison = compare_guidance(out, overrides, seeds, jobs)
    except InputError as error:
        raise SystemExit(f"error: {error}") from error
    print(json.dumps(comparison, indent=2) if as_json else format_markdown(comparison))


if __name__ == "__main__":
    typer.run(command)
