"""Depth PNGs, scan files and visualization."""

import cv2
import numpy as np
import pytest

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.depth_png import read_depth_png, write_depth_png
from depth_completion_ros.io.image_files import read_rgb, write_rgb
from depth_completion_ros.io.scan_files import infer_columns, read_scan
from depth_completion_ros.io.visualization import colorize_depth, draw_overlay
from depth_completion_ros.io.yaml_files import read_yaml


def test_depth_png_stores_meters_times_256_without_overflow(tmp_path):
    depth_m = np.array([[1.0, 10.003, 255.99, 256.0, 1e38], [np.nan, np.inf, 0, -3, 80]], np.float32)
    write_depth_png(tmp_path / "d.png", depth_m)
    units = cv2.imread(str(tmp_path / "d.png"), cv2.IMREAD_UNCHANGED)
    assert units.tolist() == [[256, 2561, 65533, 0, 0], [0, 0, 0, 0, 20480]]
    assert np.array_equal(read_depth_png(tmp_path / "d.png"), units / 256)
    assert [path.name for path in tmp_path.iterdir()] == ["d.png"]


def test_read_depth_png_reports_path_of_invalid_file(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    write_rgb(tmp_path / "color.png", image)
    assert np.array_equal(read_rgb(tmp_path / "color.png"), image)
    (tmp_path / "truncated.png").write_bytes((tmp_path / "color.png").read_bytes()[:900])
    (tmp_path / "empty.png").touch()
    for name in ("color.png", "truncated.png", "empty.png", "absent.png"):
        with pytest.raises(InputError, match=name):
            read_depth_png(tmp_path / name)


def test_read_scan_reads_bin_and_npy_and_rejects_invalid_layouts(tmp_path):
    rows = np.random.default_rng(0).normal(size=(10, 4)).astype(np.float32)
    rows.tofile(tmp_path / "scan.bin")
    np.save(tmp_path / "scan.npy", rows.astype(float))
    assert np.array_equal(read_scan(tmp_path / "scan.bin"), rows)
    assert np.array_equal(read_scan(tmp_path / "scan.npy"), rows)
    with pytest.raises(InputError, match="not a multiple of 3"):
        read_scan(tmp_path / "scan.bin", 3)
    np.save(tmp_path / "objects.npy", np.array([{}]))
    with pytest.raises(InputError, match="not a NPY file"):
        read_scan(tmp_path / "objects.npy")


def test_infer_columns_matches_real_scans(shared_data):
    for rig in (shared_data / "rigs").iterdir():
        assert infer_columns(rig / "points.bin") == len(read_yaml(rig / "calib.yaml")["points"]["fields"])
    assert {infer_columns(path) for path in shared_data.glob("kitti_*/**/*.bin")} == {4}


def test_colorize_depth_maps_near_to_red_and_invalid_to_black():
    rendered = colorize_depth(np.array([[2, 80, 1e-3, 1e4, np.nan, 0, np.inf, -1]], np.float32))[0].astype(
        int
    )
    assert rendered[0, 0] > rendered[0, 2] and rendered[1, 2] > rendered[1, 0]
    assert (rendered[:4].sum(axis=1) > 100).all()
    assert not rendered[4:].any()


def test_draw_overlay_draws_near_points_on_top_of_copy():
    image = np.full((60, 80, 3), 7, np.uint8)
    sparse = np.zeros((60, 80), np.float32)
    sparse[30, 40], sparse[30, 41] = 3, 60
    rendered = draw_overlay(image, sparse)
    assert np.array_equal(rendered[30, 41], colorize_depth(sparse)[30, 40])
    assert 2 < np.count_nonzero((rendered != 7).any(axis=2)) < 20
    assert (image == 7).all()
