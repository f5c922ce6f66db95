"""Benchmarks the mixture and draws its samples: `python -m depth_completion_ros.training.mixture`."""

import time
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.image_files import write_rgb
from depth_completion_ros.io.visualization import colorize_depth, draw_overlay
from depth_completion_ros.io.yaml_files import parse_yaml
from depth_completion_ros.training.batch import Batch
from depth_completion_ros.training.mixture import MixtureConfig, MixtureStream
from depth_completion_ros.utils.validation import parse_config

_BATCH_SIZE = 16


def draw_contact_sheet(batch: Batch, column_count: int = 4) -> np.ndarray:
    """Return an RGB grid that shows each sample's input overlaid on its image, with its target below."""
    tiles = []
    for image, sparse, target in zip(*(field.cpu().numpy() for field in batch), strict=True):
        rgb = np.ascontiguousarray((255 * image).astype(np.uint8).transpose(1, 2, 0))
        tiles.append(np.vstack([draw_overlay(rgb, sparse[0]), colorize_depth(target[0])]))
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % column_count)
    return np.vstack([np.hstack(tiles[i : i + column_count]) for i in range(0, len(tiles), column_count)])


def main(
    settings: Annotated[str, typer.Argument(help="MixtureConfig as YAML, such as '{rooms: 1}'.")] = "{}",
    crop: tuple[int, int] = (224, 384),
    seconds: float = 3.0,
    seed: int = 0,
    sheet: Annotated[Path | None, typer.Option(help="A new image file for the first batch.")] = None,
) -> None:
    if sheet and sheet.exists():
        raise InputError(f"{sheet} exists: choose another name.")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    start = time.perf_counter()
    config = parse_config(MixtureConfig, parse_yaml(settings), "")
    stream = MixtureStream(config, _BATCH_SIZE, crop, seed, device)
    rgb = draw_contact_sheet(stream.batch(0))
    print(f"first batch on {device} after {time.perf_counter() - start:.1f} s")
    if sheet:
        write_rgb(sheet, rgb)
    start, step_count = time.perf_counter(), 0
    while not step_count or time.perf_counter() - start < seconds:
        step_count += 1
        batch = stream.batch(step_count)
    finite = all(bool(field.isfinite().all()) for field in batch)  # also synchronizes
    print(f"{step_count * _BATCH_SIZE / (time.perf_counter() - start):.0f} crops/s, finite: {finite}")
    if device == "cuda":
        print(f"peak memory {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


if __name__ == "__main__":
    try:
        typer.run(main)
    except InputError as error:
        raise SystemExit(str(error)) from None
