"""Random augmentation and cropping of training frames."""

import math
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from depth_completion_ros.io.image_files import read_rgb
from depth_completion_ros.training.config import AugmentConfig, DataConfig
from depth_completion_ros.training.datasets.base import DepthDataset, DepthSample
from depth_completion_ros.training.datasets.nyu import sample_points

_PHOTO_ZOOM_RANGE = (0.6, 1.8)
_MAX_PHOTO_SIDE_PX = 1280


def sample_depth_crop(dataset: DepthDataset, config: DataConfig, index: int, rng: Generator) -> DepthSample:
    """Read frame `index` of `dataset`, and return an augmented random crop of size `config.crop`."""
    augment = config.augment
    sample = dataset.read_sample(index, int(rng.choice(augment.lines)) if augment.lines else None)
    if dataset.kind == "nyu":
        sample = _zoom_and_rotate(sample, augment, rng)
        sample = sample._replace(sparse=sample_points(sample.target, config.points, rng))
    return _crop_around_label(flip_and_jitter_color(sample, augment, rng), *config.crop, rng)


def sample_photo_crop(paths: list[Path], config: DataConfig, index: int, rng: Generator) -> DepthSample:
    """Return an augmented random crop of the unlabeled image `paths[index]`, with depth maps of zeros."""
    image = _read_photo(paths[index])
    zoom = math.exp(rng.uniform(*np.log(_PHOTO_ZOOM_RANGE)))
    zoom = max(zoom, config.crop[0] / image.shape[0], config.crop[1] / image.shape[1])
    height, width = (max(round(side / zoom), 1) for side in config.crop)
    top, left = rng.integers([image.shape[0] - height + 1, image.shape[1] - width + 1])
    image = cv2.resize(image[top : top + height, left : left + width], config.crop[::-1])
    zeros = np.zeros(config.crop, np.float32)
    return flip_and_jitter_color(DepthSample(paths[index].stem, image, zeros, zeros), config.augment, rng)


def flip_and_jitter_color(sample: DepthSample, config: AugmentConfig, rng: Generator) -> DepthSample:
    """Apply a random horizontal flip, and random brightness, contrast and saturation."""
    if config.flip and rng.random() < 0.5:
        sample = DepthSample(sample.name, *(cv2.flip(array, 1) for array in sample[1:]))
    if not config.colour:
        return sample
    brightness, contrast, saturation = rng.uniform(1 - config.colour, 1 + config.colour, 3)
    matrix = saturation * np.eye(3) + (1 - saturation) * np.array([0.299, 0.587, 0.114])
    offset = np.full((3, 1), (1 - contrast) * np.mean(cv2.mean(sample.image)[:3]))
    return sample._replace(
        image=cv2.transform(sample.image, brightness * np.hstack([contrast * matrix, offset]))
    )


def _zoom_and_rotate(sample: DepthSample, config: AugmentConfig, rng: Generator) -> DepthSample:
    """Warp the image and the target, and divide the target's depth by the zoom factor."""
    height, width = sample.target.shape
    scale = rng.uniform(1, config.zoom)
    center = ((width - 1) / 2, (height - 1) / 2)
    warp = cv2.getRotationMatrix2D(center, rng.uniform(-config.rotation_deg, config.rotation_deg), scale)
    target = cv2.warpAffine(sample.target, warp, (width, height), flags=cv2.INTER_NEAREST) / np.float32(scale)
    return sample._replace(image=cv2.warpAffine(sample.image, warp, (width, height)), target=target)


def _crop_around_label(sample: DepthSample, height: int, width: int, rng: Generator) -> DepthSample:
    """Center the crop on a random labeled pixel, clamped to the frame, so that no crop is only sky."""
    label_indices = np.flatnonzero(sample.target > 0)
    row, column = divmod(int(rng.choice(label_indices)) if len(label_indices) else 0, sample.target.shape[1])
    top = max(0, min(row - height // 2, sample.target.shape[0] - height))
    left = max(0, min(column - width // 2, sample.target.shape[1] - width))
    return sample.crop(top, left, height, width)


@lru_cache(maxsize=2048)  # decoding takes longer than training on the crop
def _read_photo(path: Path) -> np.ndarray:
    image = read_rgb(path)
    scale = _MAX_PHOTO_SIDE_PX / max(image.shape)
    return cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) if scale < 1 else image
