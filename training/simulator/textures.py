"""An atlas of procedural, tileable, single-channel textures."""

from functools import cache

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from depth_completion_ros.training.simulator.tensors import upload_array

_SIZE = 128
MIP_LEVELS = 7  # each level doubles the blur radius, for anti-aliasing
VARIANT_COUNT = 8
# The atlas index of each kind's first variant.
NOISE, BLOTCHES, STRIPES, WINDOWS, BRICKS, COLLAGE = range(0, 6 * VARIANT_COUNT, VARIANT_COUNT)

_V, _U = np.mgrid[:_SIZE, :_SIZE] / _SIZE
_FREQUENCY = np.hypot(np.fft.fftfreq(_SIZE)[:, None], np.fft.rfftfreq(_SIZE))


def _make_fractal(rng: np.random.Generator, slope: float) -> np.ndarray:
    spectrum = np.fft.rfft2(rng.normal(size=(_SIZE, _SIZE))) / (_FREQUENCY + 1.5 / _SIZE) ** slope
    noise = np.fft.irfft2(spectrum)
    return (noise - noise.mean()) / noise.std()


def _make_noise(rng: np.random.Generator, variant: int) -> np.ndarray:
    return 0.5 + 0.2 * _make_fractal(rng, 0.7 + 0.13 * variant)


def _make_blotches(rng: np.random.Generator, variant: int) -> np.ndarray:
    return 0.5 + 4 * (_make_fractal(rng, 1.4 + 0.17 * variant) - rng.uniform(-0.2, 0.6))


def _make_stripes(rng: np.random.Generator, variant: int) -> np.ndarray:
    if variant < 5:
        return (0.5, 0.5, 0.3, 0.15, 0.06)[variant] > _U * 4 % 1
    return np.tile(rng.random(17)[np.searchsorted(np.sort(rng.random(16)), _U[0])], (_SIZE, 1))


def _make_windows(rng: np.random.Generator, variant: int) -> np.ndarray:
    du, dv = np.abs(_U * 3 % 1 - 0.5), np.abs(_V * 3 % 1 - 0.5)
    shade = rng.choice([1, 1, 1, 0.93, 0.7, 0], (3, 3))[(_V * 3).astype(int), (_U * 3).astype(int)]
    is_pane = (du < rng.uniform(0.16, 0.42)) & (dv < rng.uniform(0.2, 0.35)) & (du > 0.02 * (variant % 2))
    return np.maximum(is_pane * shade, 0.4 * (dv > 0.47) * (variant > 3))


def _make_bricks(rng: np.random.Generator, variant: int) -> np.ndarray:
    rows = 16 if variant % 2 else 8
    row = (_V * rows).astype(int)
    column = (_U * 8 + 0.5 * (row % 2) * (variant < 5)) % 8
    joint = (_V * rows % 1 < 0.12) | (column % 1 < 0.06)
    return np.maximum(joint, rng.uniform(0, 0.1 + 0.08 * variant, (rows, 8))[row, column.astype(int)])


def _make_collage(rng: np.random.Generator, variant: int) -> np.ndarray:
    """Generate a dead-leaves texture of rectangles and disks, which has the edge statistics of photos."""
    canvas = np.zeros((_SIZE, _SIZE), np.float32)
    for size in np.sort(rng.pareto(1.3, 12 + 25 * variant) * 3 + 2).clip(max=30)[::-1].astype(int):
        canvas = np.roll(canvas, tuple(rng.integers(_SIZE, size=2)), (0, 1))
        shade = float(rng.beta(0.5, 0.5))
        if rng.random() < 0.75:
            canvas[: 2 * size, : int(size * rng.uniform(0.5, 4))] = shade
        else:
            cv2.circle(canvas, (_SIZE // 2, _SIZE // 2), int(size), (shade,), -1)
    return canvas


@cache
def _build_atlas(device: torch.device) -> Tensor:
    """Stack every mip level of every texture vertically, each padded with one wrapped row and column."""
    rng = np.random.default_rng(0)
    generators = _make_noise, _make_blotches, _make_stripes, _make_windows, _make_bricks, _make_collage
    images = [generate(rng, variant) for generate in generators for variant in range(VARIANT_COUNT)]
    sigma = 0.4 * (2.0 ** np.arange(MIP_LEVELS) - 1)
    blur = np.exp(-2 * (np.pi * sigma[:, None, None] * _FREQUENCY) ** 2)
    levels = np.fft.irfft2(np.fft.rfft2(np.array(images, float).clip(0, 1))[:, None] * blur).clip(0, 1)
    padded = np.pad(levels, [(0, 0), (0, 0), (0, 1), (0, 1)], "wrap")
    return upload_array(padded.reshape(1, 1, -1, _SIZE + 1), device)


def sample_texture(texture: Tensor | int, u: Tensor, v: Tensor, footprint: Tensor) -> Tensor:
    """Return (B, H, W) values of `texture` in 0..1. `u`, `v` and the pixel `footprint` are in tiles."""
    atlas = _build_atlas(u.device)
    level = torch.log2(footprint * _SIZE + 1).floor_().clamp_(max=MIP_LEVELS - 1)
    row = (level + texture * MIP_LEVELS) * (_SIZE + 1) + v % 1 * _SIZE
    grid = torch.stack([u % 1 * 2 - 1, row * (2 / (atlas.shape[2] - 1)) - 1], -1)
    values = F.grid_sample(atlas, grid.flatten(0, 1)[None], padding_mode="border", align_corners=True)
    return values.view(u.shape)
