"""The NYUv2 dataset, as the `.h5` files of Sparse-to-Dense or the image pairs of BTS or DenseDepth."""

import zlib
from pathlib import Path

import cv2
import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.depth_png import read_depth_png
from depth_completion_ros.io.image_files import read_image_file, read_rgb
from depth_completion_ros.training.datasets import base
from depth_completion_ros.training.datasets.base import DepthSample, FrameFiles, Split, index_files_by_stem
from depth_completion_ros.utils.extras import require_modules

LAYOUT = (
    "NYUv2's {train,val}/SCENE/*.h5, or {train,test}/SCENE/{rgb_N.jpg,sync_depth_N.png}, "
    "or nyu2_test/NAME_{colors,depth}.png and nyu2_train/SCENE/NAME.{jpg,png}"
)
HALF_SIZE = (240, 320)
CROP_SIZE = (228, 304)
_SPLIT_DIRECTORIES = {
    "train": ("train", "nyu2_train", "sync", "official_splits/train"),
    "val": ("val", "test", "nyu2_test", "official_splits/test"),
}
_UINT8_RANGE_M = 10.0
_MAX_INPAINTED_HOLE_FRACTION = 0.002


class NyuDataset(base.DepthDataset):
    kind = "nyu"
    crop_description = f"halved, centre {CROP_SIZE[1]}x{CROP_SIZE[0]}"
    density_unit = "points"
    densities = (500, 200, 100, 50)

    def detect_label_version(self) -> str:
        """Return "raw" if sampled frames have holes, as all raw Kinect frames do, or else "in-painted"."""
        subset = self.subsample_frames(4)
        hole_fraction = max(np.mean(subset.read_sample(index).target == 0) for index in range(len(subset)))
        return "raw" if hole_fraction > _MAX_INPAINTED_HOLE_FRACTION else "in-painted"

    def read_sample(self, index: int, density: int | None = None, seed: int = 0) -> DepthSample:
        files = self.frames[index]
        image, depth_m = _read_h5(files.image) if files.image.suffix == ".h5" else _read_image_pair(files)
        if depth_m.shape not in (HALF_SIZE, (480, 640)):
            raise InputError(f"{files.image} is {depth_m.shape[1]}x{depth_m.shape[0]}, and NYUv2 is 640x480")
        image = cv2.resize(image, HALF_SIZE[::-1], interpolation=cv2.INTER_AREA)
        depth_m = cv2.resize(depth_m, HALF_SIZE[::-1], interpolation=cv2.INTER_NEAREST)
        top, left = np.subtract(HALF_SIZE, CROP_SIZE) // 2
        sample = DepthSample(files.name, image, depth_m, depth_m).crop(top, left, *CROP_SIZE)
        # Seeding by name gives a frame the same points in any subset.
        rng = np.random.default_rng([seed, zlib.crc32(files.name.encode())])
        return sample._replace(sparse=sample_points(sample.target, density or self.densities[0], rng))


def sample_points(depth_m: np.ndarray, point_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return an (H, W) sparse map of `point_count` pixels, sampled uniformly where `depth_m` is positive."""
    valid_indices = np.flatnonzero(depth_m > 0)
    indices = rng.choice(valid_indices, min(point_count, len(valid_indices)), replace=False)
    sparse = np.zeros_like(depth_m)
    sparse.flat[indices] = depth_m.flat[indices]
    return sparse


def find_dataset(root: Path, split: Split) -> NyuDataset | None:
    """Return `split` under `root`, or None if `root` does not have `LAYOUT`."""
    candidates = [root / name for name in _SPLIT_DIRECTORIES["train" if split == "train" else "val"]]
    is_dataset_root = any((root / name).is_dir() for names in _SPLIT_DIRECTORIES.values() for name in names)
    for directory in filter(Path.is_dir, candidates if is_dataset_root else [root]):
        frames = _list_scene_frames(directory, "")
        for scene in sorted(filter(Path.is_dir, directory.iterdir())):
            frames += _list_scene_frames(scene, f"{scene.name}_")
        if frames:
            return NyuDataset(directory, frames)
    return None


def _list_scene_frames(scene: Path, name_prefix: str) -> list[FrameFiles]:
    pngs, jpegs = index_files_by_stem(scene, (".png",)), index_files_by_stem(scene, (".jpg", ".jpeg"))
    pairs = [(stem, path, path) for stem, path in index_files_by_stem(scene, (".h5",)).items()]
    for stem, path in pngs.items():
        if (name := stem.removesuffix("_colors")) != stem:
            pairs.append((name, path, base.find_matching_file(pngs, f"{name}_depth", scene, path)))
        elif (name := stem.removeprefix("sync_depth_")) != stem:
            pairs.append((name, base.find_matching_file(pngs | jpegs, f"rgb_{name}", scene, path), path))
        elif stem in jpegs:
            pairs.append((stem, jpegs[stem], path))
    return [FrameFiles(name_prefix + name, image, None, target) for name, image, target in pairs]


def _read_h5(path: Path) -> tuple[np.ndarray, np.ndarray]:
    require_modules("reading .h5 files", "h5py")
    import h5py

    try:
        with h5py.File(path, "r") as file:
            image, depth_m = file["rgb"][()], file["depth"][()].astype(np.float32)
    except (OSError, KeyError) as error:
        raise InputError(f"{path} is corrupt, or lacks the arrays `rgb` and `depth`: {error}") from error
    if image.dtype != np.uint8 or image.shape != (3, *depth_m.shape):
        raise InputError(f"{path} must contain `rgb` as (3, H, W) uint8 and `depth` as (H, W) meters")
    return np.ascontiguousarray(image.transpose(1, 2, 0)), np.nan_to_num(depth_m, posinf=0).clip(min=0)


def _read_image_pair(files: FrameFiles) -> tuple[np.ndarray, np.ndarray]:
    assert files.target is not None
    image = read_rgb(files.image)
    if "nyu2_train" in files.target.absolute().parts:
        # DenseDepth's release stores its training depth as uint8. Elsewhere, uint8 has no known scale.
        encoded = read_image_file(files.target, cv2.IMREAD_ANYDEPTH)
        depth_m = encoded * np.float32(_UINT8_RANGE_M / 255 if encoded.dtype == np.uint8 else 1e-3)
    else:
        depth_m = read_depth_png(files.target, 1000)
    base.require_same_size(files.target, depth_m, files.image, image)
    return image, depth_m
