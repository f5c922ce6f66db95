"""Small datasets in each supported layout, in the formats of their official downloads."""

import cv2
import numpy as np
import pytest

from depth_completion_ros.io.depth_png import write_depth_png
from depth_completion_ros.io.image_files import write_rgb


def _generate_scene(size, seed):
    """Return the image, sparse depth and dense depth of a ground plane with a box in front of it."""
    rng = np.random.default_rng(seed)
    height, width = size
    depth = np.repeat(np.linspace(30, 5, height, dtype=np.float32)[:, None], width, axis=1)
    left = int(rng.integers(4, width // 2))
    depth[height // 4 : 3 * height // 4, left : left + width // 4] = 4 + rng.random()
    image = cv2.applyColorMap((8 * depth).astype(np.uint8), cv2.COLORMAP_VIRIDIS)
    return image, depth * (rng.random(size) < 0.08), depth


@pytest.fixture(scope="session")
def write_frame():
    def write_frame_files(image_path, sparse_path, target_path, size=(48, 64), seed=0):
        paths = (image_path, sparse_path, target_path)
        for path, array in zip(paths, _generate_scene(size, seed), strict=True):
            if path is not None:
                path.parent.mkdir(parents=True, exist_ok=True)
                (write_rgb if array.ndim == 3 else write_depth_png)(path, array)

    return write_frame_files


@pytest.fixture
def plain_dataset_root(tmp_path, write_frame):
    root = tmp_path / "my [frames]"
    for index in range(5):
        write_frame(
            *(root / subdirectory / f"{index:04}.png" for subdirectory in ("image", "sparse", "groundtruth")),
            seed=index,
        )
    return root


@pytest.fixture
def kitti_root(tmp_path, write_frame):
    """A KITTI tree with train and val drives that include their images, and both selections."""
    root = tmp_path / "kitti"
    for split, drive in (("train", "2011_09_26_drive_0001_sync"), ("val", "2011_09_28_drive_0037_sync")):
        for camera in ("image_02", "image_03"):
            drive_directory = root / split / drive
            depth_paths = (
                drive_directory / "proj_depth" / subdirectory / camera / "0000000005.png"
                for subdirectory in ("velodyne_raw", "groundtruth")
            )
            write_frame(drive_directory / camera / "data" / "0000000005.png", *depth_paths)
    selection = root / "depth_selection"
    name_format = "2011_09_26_drive_0002_sync_{}_0000000005_image_02.png"
    subdirectories = ("image", "velodyne_raw", "groundtruth_depth")
    write_frame(
        *(
            selection / "val_selection_cropped" / subdirectory / name_format.format(subdirectory)
            for subdirectory in subdirectories
        )
    )
    for index in range(2):
        test_set = selection / "test_depth_completion_anonymous"
        write_frame(
            *(test_set / subdirectory / f"{index:010}.png" for subdirectory in subdirectories[:2]),
            None,
            seed=index,
        )
    return root


@pytest.fixture
def nyu_root(tmp_path):
    import h5py

    root = tmp_path / "nyudepthv2"
    for index, scene in enumerate(("train/kitchen_0001", "train/office_0002", "val/official")):
        (root / scene).mkdir(parents=True)
        image, _, depth = _generate_scene((480, 640), index)
        with h5py.File(root / scene / "00001.h5", "w") as file:
            file["rgb"], file["depth"] = image.transpose(2, 0, 1), depth / 4
    return root
