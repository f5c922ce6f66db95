"""Directories of images and scans, and time ranges of a bag, produce the sparse maps of the full bag."""

import numpy as np
import pytest

from depth_completion_ros.io.depth_png import read_depth_png
from depth_completion_ros.io.image_files import write_rgb

OPTIONS = ("--model", "classical", "--device", "cpu", "--save-sparse", "--no-previews")


@pytest.fixture
def run_sparse_maps(cli, tmp_path):
    def run_and_read(source, *options):
        cli("run", source, "--out", tmp_path / "out", "--overwrite", *OPTIONS, *options)
        return {int(path.stem): read_depth_png(path) for path in sorted(tmp_path.glob("out/sparse/*"))}

    return run_and_read


def format_kitti_calibration(street, shift_m=0.0):
    projection = np.c_[street.intrinsics, np.zeros(3)]
    pose = street.camera_from_lidar[:3] + np.c_[np.zeros((3, 3)), [shift_m, 0, 0]]
    lines = {**{f"P{index}": projection for index in range(4)}, "Tr": pose}
    return "".join(f"{name}: {' '.join(map(str, matrix.ravel()))}\n" for name, matrix in lines.items())


def write_frames(street, root, format_image_name, format_scan_name, shifts_m=(0, 0, 0)):
    for index, (frame, shift_m) in enumerate(zip(street.frames, shifts_m, strict=False)):
        image, scan = root / format_image_name(index), root / format_scan_name(index)
        for path in (image, scan):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_rgb(image, frame.image)
        points = (frame.points - shift_m * street.camera_from_lidar[0, :3]).astype(np.float32)
        if scan.suffix == ".pcd":
            pytest.importorskip("pypcd4").PointCloud.from_xyz_points(points).save(scan)
        else:
            np.c_[points, frame.intensity].astype(np.float32).tofile(scan)


def assert_sparse_maps_match(actual, expected):
    for actual_m, expected_m in zip(actual.values(), expected.values(), strict=True):
        assert np.count_nonzero(expected_m) > 500 and np.mean(np.abs(actual_m - expected_m) > 0.01) < 1e-3


@pytest.mark.parametrize(
    ("format_image_name", "format_scan_name", "expected_numbers"),
    [
        (lambda n: f"image_2/{n + 4:06}.png", lambda n: f"velodyne/{n + 4:06}.bin", [4, 5, 6]),
        (lambda n: f"photo_{n + 9}.JPG", lambda n: f"scan{n + 9:03}.pcd", [9, 10, 11]),
        (lambda n: f"my cam/data/{'abc'[n]}.png", lambda n: f"3d/{'abc'[n]}.pcd", [0, 1, 2]),
        (lambda n: f"cam/1700000000.{n}1.png", lambda n: f"top/scan_1700000000{n}00000.bin", [0, 1, 2]),
    ],
    ids=["KITTI odometry", "numbers", "names", "dates"],
)
def test_run_on_directory_matches_bag(
    street, street_bag, run_sparse_maps, tmp_path, format_image_name, format_scan_name, expected_numbers
):
    root = tmp_path / "recording"
    write_frames(street, root, format_image_name, format_scan_name)
    (root / "calib.txt").write_text(format_kitti_calibration(street))
    if (root / "image_2").exists():
        write_frames(street, root, lambda n: f"image_3/{n + 4:06}.png", format_scan_name)
        (root / "times.txt").write_text("".join(f"{0.1036 * n:e}\r\n" for n in range(9)))
    actual = run_sparse_maps(root)
    assert list(actual) == expected_numbers
    assert_sparse_maps_match(actual, run_sparse_maps(street_bag(frames=3), "--no-deskew"))


def test_run_on_kitti_object_set_uses_per_frame_calibration(street, street_bag, run_sparse_maps, tmp_path):
    root, shifts_m = tmp_path / "training", (0, 0.5, -0.25)
    write_frames(street, root, lambda n: f"image_2/{n:06}.png", lambda n: f"velodyne/{n:06}.bin", shifts_m)
    (root / "calib").mkdir()
    for index, shift_m in enumerate(shifts_m):
        (root / "calib" / f"{index:06}.txt").write_text(format_kitti_calibration(street, shift_m))
    assert_sparse_maps_match(run_sparse_maps(root), run_sparse_maps(street_bag(frames=3), "--no-deskew"))


def test_run_with_time_range_selects_frames_in_range(cli, street_bag, run_sparse_maps, tmp_path):
    bag = street_bag(frames=5)
    all_maps = run_sparse_maps(bag)
    assert_sparse_maps_match(
        run_sparse_maps(bag, "--start", 0.15, "--end", 0.3), {0: all_maps[2], 1: all_maps[3]}
    )
    assert "lasts 0.4 s" in cli("label", bag, "--out", tmp_path / "none", "--start", 1, code=1).error
