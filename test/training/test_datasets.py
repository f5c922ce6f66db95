import shutil
from functools import partial

import cv2
import h5py
import numpy as np
import pytest
import torch

from depth_completion_ros.errors import InputError
from depth_completion_ros.training.datasets import open_dataset
from depth_completion_ros.training.datasets.augment import sample_depth_crop
from depth_completion_ros.training.datasets.directory import mask_depth_edges
from depth_completion_ros.training.datasets.kitti_lines import CALIBRATIONS, keep_lines
from depth_completion_ros.training.datasets.stream import FileStream
from depth_completion_ros.training.distributed import DistributedContext
from depth_completion_ros.training.recipe import load_recipe

DRIVE = "2011_09_26_drive_0001_sync"


def list_frame_names(dataset):
    return [frame.name for frame in dataset.frames]


def test_kitti_splits_open_from_root_or_split_directory(kitti_root):
    train = [f"{DRIVE}_0000000005_image_0{camera}" for camera in (2, 3)]
    assert list_frame_names(open_dataset(kitti_root, "train")) == train
    assert list_frame_names(open_dataset(kitti_root / "train" / DRIVE, "val")) == train
    assert list_frame_names(open_dataset(kitti_root, "val")) == [
        "2011_09_26_drive_0002_sync_0000000005_image_02"
    ]
    assert len(open_dataset(kitti_root / "val", "val")) == 2
    test_set = open_dataset(kitti_root, "test")
    assert list_frame_names(test_set) == ["0000000000", "0000000001"]
    assert not test_set.has_labels and test_set.read_sample(0).sparse.any()


def test_kitti_separate_archives_with_raw_root_match_merged_tree(kitti_root, tmp_path):
    expected = open_dataset(kitti_root, "train").read_sample(1)
    drive, separate_root, raw = kitti_root / "train" / DRIVE, tmp_path / "separate", tmp_path / "raw"
    for archive, subdirectory in (
        ("data_depth_velodyne", "velodyne_raw"),
        ("data_depth_annotated", "groundtruth"),
    ):
        shutil.copytree(
            drive / "proj_depth" / subdirectory,
            separate_root / archive / "train" / DRIVE / "proj_depth" / subdirectory,
        )
    with pytest.raises(InputError, match=r"no images for .*data\.raw"):
        open_dataset(separate_root, "train")
    shutil.copytree(drive, raw / "2011_09_26" / DRIVE, ignore=shutil.ignore_patterns("proj_depth"))
    sample = open_dataset(separate_root, "train", raw=raw).read_sample(1)
    for field in ("name", "image", "sparse", "target"):
        np.testing.assert_array_equal(getattr(sample, field), getattr(expected, field))


@pytest.mark.parametrize(("line_count", "line_stride"), [(32, 2), (16, 4), (8, 8)])
@pytest.mark.parametrize("camera", [2, 3])
def test_keep_lines_selects_whole_rings_in_frame_and_crop(line_count, line_stride, camera):
    calibration = CALIBRATIONS["2011_09_28"]
    up = np.array(calibration.lidar_up)
    forward = np.array([0, 0, 1]) - up[2] * up
    rng = np.random.default_rng(0)
    line_indices = rng.integers(-28, 4, 4000)
    elevation, azimuth = np.radians(0.42 * (line_indices + 0.5))[:, None], rng.uniform(-0.5, 0.5, (4000, 1))
    horizontal = np.cos(azimuth) * forward + np.sin(azimuth) * np.cross(up, forward)
    points = rng.uniform(4, 60, (4000, 1)) * (np.cos(elevation) * horizontal + np.sin(elevation) * up)
    points += np.array(calibration.lidar_origin_m) - [0.535 * (camera - 2), 0, 0]
    columns, rows = (
        np.rint(calibration.focal * points[:, :2] / points[:, 2:] + calibration.center).astype(int).T
    )
    sparse, line_map = np.zeros((2, *calibration.size), np.float32)
    in_view = rows < len(sparse)
    sparse[rows[in_view], columns[in_view]], line_map[rows[in_view], columns[in_view]] = (
        points[in_view, 2],
        line_indices[in_view],
    )
    expected = sparse * (line_map % line_stride == 0)
    name = f"2011_09_28_drive_image_0{camera}"
    np.testing.assert_array_equal(keep_lines(sparse, name, line_count), expected)
    np.testing.assert_array_equal(keep_lines(sparse[18:, 4:1220], name, line_count), expected[18:, 4:1220])


def test_nyu_sparse_points_have_exact_count_and_depend_on_seed(nyu_root):
    dataset = open_dataset(nyu_root, "train")
    assert (len(dataset), len(open_dataset(nyu_root, "val"))) == (2, 1)
    for count in dataset.densities:
        sample = dataset.read_sample(1, count)
        assert sample.image.shape == (228, 304, 3)
        assert np.count_nonzero(sample.sparse) == count
        np.testing.assert_array_equal(sample.sparse[sample.sparse > 0], sample.target[sample.sparse > 0])
    np.testing.assert_array_equal(
        dataset.read_sample(1).sparse, dataset.select_frames([1]).read_sample(0).sparse
    )
    assert (dataset.read_sample(1).sparse != dataset.read_sample(1, seed=1).sparse).any()


def test_nyu_png_pairs_match_h5_files(nyu_root, tmp_path):
    with h5py.File(nyu_root / "val/official/00001.h5") as file:
        bgr, depth = file["rgb"][()].transpose(1, 2, 0)[..., ::-1], file["depth"][()]
    files = {
        "nyu2_test/00000_colors.png": bgr,
        "nyu2_test/00000_depth.png": np.rint(1000 * depth).astype(np.uint16),
        "nyu2_train/hall/1.jpg": bgr,
        "nyu2_train/hall/1.png": np.rint(25.5 * depth).astype(np.uint8),
    }
    for name, array in files.items():
        (tmp_path / "png" / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(tmp_path / "png" / name), array)
    expected = open_dataset(nyu_root, "val").read_sample(0)
    np.testing.assert_array_equal(open_dataset(tmp_path / "png", "val").read_sample(0).image, expected.image)
    for split, tolerance in (("val", 0.001), ("train", 0.02)):
        np.testing.assert_allclose(
            open_dataset(tmp_path / "png", split).read_sample(0).target, expected.target, atol=tolerance
        )
    shutil.move(tmp_path / "png/nyu2_train", tmp_path / "unknown_scale")
    with pytest.raises(InputError, match="uint8"):
        open_dataset(tmp_path / "unknown_scale", "train").read_sample(0)


def test_unknown_layout_error_lists_expected_and_found_entries(tmp_path):
    (tmp_path / "images").mkdir()
    with pytest.raises(InputError, match=r"Expected KITTI's .*proj_depth.* Found images/"):
        open_dataset(tmp_path, "train", "kitti")


def test_plain_dataset_ignores_hidden_files_and_reports_missing_image(plain_dataset_root):
    (plain_dataset_root / "sparse" / "._0001.png").write_bytes(b"resource fork")
    assert len(open_dataset(plain_dataset_root, "train")) == 5
    (plain_dataset_root / "image" / "0003.png").unlink()
    with pytest.raises(InputError, match=r"0003\.png has no matching file"):
        open_dataset(plain_dataset_root, "train")


def make_stream(root, *overrides, kind="folder", rank=0, world_size=1):
    recipe = load_recipe("finetune", ["data.batch_size=4", "data.crop=[32,32]", *overrides])
    dataset = open_dataset(root, "train", kind)
    sample_crop = partial(sample_depth_crop, dataset, recipe.data)
    return FileStream(
        sample_crop, len(dataset), recipe, DistributedContext(torch.device("cpu"), rank, world_size)
    )


@pytest.mark.parametrize("worker_count", [0, 1])
def test_file_stream_reports_corrupt_sample_in_one_line(plain_dataset_root, worker_count):
    path = plain_dataset_root / "groundtruth" / "0002.png"
    path.write_bytes(path.read_bytes()[:40])
    file_stream = make_stream(plain_dataset_root, f"data.workers={worker_count}")
    with pytest.raises(InputError, match=r"\A[^\n]*groundtruth/0002\.png[^\n]*\Z"):
        for step in range(2):
            file_stream.load_batch(step)


def test_file_stream_batch_depends_only_on_step_and_is_sharded_by_rank(plain_dataset_root):
    full_stream = make_stream(plain_dataset_root, "data.workers=1")
    batches = [full_stream.load_batch(step) for step in range(4)]
    assert not torch.equal(batches[2].image, batches[3].image)
    shards = [make_stream(plain_dataset_root, rank=rank, world_size=2).load_batch(3) for rank in range(2)]
    for expected, *shard_tensors in zip(batches[3], *shards, strict=True):
        assert torch.equal(expected, torch.cat(shard_tensors))
    has_return = batches[3].sparse > 0
    assert torch.equal(batches[3].sparse[has_return], batches[3].target[has_return])


def test_nyu_crop_padded_for_dgdf_keeps_all_points(nyu_root):
    options = ("data.crop=[256,320]", "data.augment.zoom=1.5", "data.augment.rotation_deg=5")
    batch = make_stream(nyu_root, *options, kind="nyu").load_batch(0)
    assert batch.image.shape == (4, 3, 256, 320)
    assert (batch.sparse > 0).sum((1, 2, 3)).tolist() == [500] * 4
    assert not batch.target[..., 228:, :].any() and not batch.target[..., 304:].any()


def test_mask_depth_edges_removes_only_labels_at_edge():
    labels = np.tile(np.linspace(10, 11, 20, dtype=np.float32), (6, 1))
    labels[:, 10:] *= 2
    labels[2, 3] = 0
    expected = labels.copy()
    expected[:, 8:12] = 0
    assert np.array_equal(mask_depth_edges(labels), expected)


@pytest.mark.parametrize("layout", ["PENet", "Sparse-to-Dense"])
def test_kitti_opens_in_layouts_of_other_projects(tmp_path, write_frame, layout):
    drive, frame = "2011_09_26_drive_0001_sync", "image_02/0000000005.png"
    root = tmp_path / ("kitti_depth/depth" if layout == "PENet" else "data")
    images = tmp_path / "kitti_raw/2011_09_26" if layout == "PENet" else root / "data_rgb/train"
    for split in ("train", "val"):
        write_frame(
            images / drive / frame.replace("/", "/data/"),
            root / f"data_depth_velodyne/{split}/{drive}/proj_depth/velodyne_raw/{frame}",
            root / f"data_depth_annotated/{split}/{drive}/proj_depth/groundtruth/{frame}",
        )
    selection = root / ("data_depth_selection" if layout == "PENet" else "depth_selection")
    subdirectories = ("image", "velodyne_raw", "groundtruth_depth")
    write_frame(
        *(
            selection / "val_selection_cropped" / subdirectory / f"official_{subdirectory}_1.png"
            for subdirectory in subdirectories
        )
    )
    write_frame(
        *(
            selection / "test_depth_completion_anonymous" / subdirectory / "7.png"
            for subdirectory in subdirectories[:2]
        ),
        None,
    )
    for opened_root in {root, tmp_path if layout == "PENet" else root}:
        assert list_frame_names(open_dataset(opened_root, "train")) == [f"{drive}_0000000005_image_02"]
        assert list_frame_names(open_dataset(opened_root, "val")) == ["official_1"]
        assert list_frame_names(open_dataset(opened_root, "test")) == ["7"]


def test_nyu_in_bts_layout_has_raw_labels(nyu_root, tmp_path):
    root, depth_mm = tmp_path / "nyu_depth_v2", np.full((480, 640), 2500, np.uint16)
    depth_mm[100:200, 100:200] = 0
    for scene in ("sync/kitchen_0028b", "official_splits/train/office", "official_splits/test/bathroom"):
        (root / scene).mkdir(parents=True)
        cv2.imwrite(str(root / scene / "rgb_00045.jpg"), np.zeros((480, 640, 3), np.uint8))
        cv2.imwrite(str(root / scene / "sync_depth_00045.png"), depth_mm)
    official = open_dataset(root, "val")
    assert (
        list_frame_names(official)
        == list_frame_names(open_dataset(root / "official_splits", "val"))
        == ["bathroom_00045"]
    )
    assert list_frame_names(open_dataset(root, "train")) == ["kitchen_0028b_00045"]
    assert official.read_sample(0).target.max() == 2.5
    assert (official.detect_label_version(), open_dataset(nyu_root, "val").detect_label_version()) == (
        "raw",
        "in-painted",
    )
