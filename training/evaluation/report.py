"""An HTML report with the tables, error maps and guidance visualizations."""

import json
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor, nn

from depth_completion_ros.completer import DepthCompleter
from depth_completion_ros.io.atomic_files import write_atomically
from depth_completion_ros.io.image_files import write_rgb
from depth_completion_ros.io.visualization import colorize_depth, draw_overlay
from depth_completion_ros.models.checkpoint import load_checkpoint
from depth_completion_ros.training.datasets import DepthSample
from depth_completion_ros.training.evaluation import visualization
from depth_completion_ros.training.evaluation.baselines import run_ip_basic
from depth_completion_ros.training.evaluation.frames import complete_sample
from depth_completion_ros.training.evaluation.tables import Table, build_tables

_HTML_HEAD = (
    '<!doctype html><meta charset="utf-8"><title>Evaluation</title><style>'
    "body{font-family:sans-serif;margin:2em}td,th{padding:.15em .8em;text-align:left}"
    "figure{display:inline-block;margin:.3em;max-width:47%}img{max-width:100%}</style>"
)


def write_report(
    directory: Path,
    evaluation: dict[str, Any],
    samples: Iterable[DepthSample],
    completer: DepthCompleter,
    pad: tuple[int, int],
) -> Path:
    """Write `evaluation` and images of `samples` into `directory`, and return the path of index.html."""
    write_atomically(directory / "results.json", json.dumps(evaluation, indent=2).encode())
    model = evaluation["model"]
    network = None if model == "classical" else load_checkpoint(model)
    html = [_HTML_HEAD, f"<h1>{escape(model)}</h1>", *map(_format_html_table, build_tables(evaluation, True))]
    for frame_index, sample in enumerate(samples):
        html.append(f"<h2>{escape(sample.name)}</h2>")
        images = _draw_outputs(sample, *complete_sample(completer, sample, pad))
        images |= {} if network is None else _draw_guidance(network, sample)
        for image_index, (caption, image) in enumerate(images.items()):
            name = f"frame{frame_index}_{image_index:02}.png"
            write_rgb(directory / name, image)
            html.append(
                f'<figure><img src="{name}" alt=""><figcaption>{escape(caption)}</figcaption></figure>'
            )
    write_atomically(directory / "index.html", "\n".join(html).encode(errors="replace"))
    return directory / "index.html"


def _draw_outputs(
    sample: DepthSample, masked_m: np.ndarray, dense_m: np.ndarray, confidence: np.ndarray
) -> dict[str, np.ndarray]:
    color_range = visualization.compute_color_range(sample.sparse)
    images = {"input": draw_overlay(sample.image, sample.sparse, *color_range)}
    images["masked output"] = colorize_depth(masked_m, *color_range)
    for method, depth_m in (("model", dense_m), ("IP-Basic", run_ip_basic(sample.sparse))):
        images[method] = colorize_depth(depth_m, *color_range)
        caption = f"{method}: error, 0 (black) to {visualization.FULL_SCALE_ERROR:.0%} (yellow)"
        images[caption] = visualization.draw_error_map(depth_m, sample.target)
    images["confidence, 0 (black) to 1 (yellow)"] = visualization.draw_heat_map(confidence)
    return images | {"ground truth": colorize_depth(sample.target, *color_range)}


@torch.no_grad()
def _draw_guidance(network: nn.Module, sample: DepthSample) -> dict[str, np.ndarray]:
    """Draw the gates or adaptors of each module that has `visualize_guidance`, at the image's size."""
    names = {
        module: name for name, module in network.named_modules() if hasattr(module, "visualize_guidance")
    }
    images = {}

    def draw_module(module: Any, inputs: tuple[Tensor, ...]) -> None:
        for map_name, maps in module.visualize_guidance(*inputs[:2]).items():
            values = maps[0, :3].float().permute(1, 2, 0).cpu().numpy()
            rgb = np.rint(255 * np.pad(values, [(0, 0), (0, 0), (0, 3 - values.shape[2])])).astype(np.uint8)
            image = visualization.draw_heat_map(values[..., 0]) if values.shape[2] == 1 else rgb
            caption = f"{names[module]}: {map_name}"
            images[caption] = cv2.resize(image, sample.sparse.shape[::-1], interpolation=cv2.INTER_NEAREST)

    hooks = [module.register_forward_pre_hook(draw_module) for module in names]
    network(*sample.to_tensors(next(network.parameters()).device))
    for hook in hooks:
        hook.remove()
    return images


def _format_html_table(table: Table) -> str:
    def format_row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = format_row(table.headings, "th") + "".join(format_row(cells, "td") for cells in table.rows)
    return f"<h2>{escape(table.title)}</h2><table>{body}</table>"
