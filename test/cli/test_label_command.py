"""`label` against true depth, and against KITTI's official labels."""

import json

import cv2
import numpy as np
import pytest

from depth_completion_ros.io.depth_png import read_depth_png
from depth_completion_ros.io.image_files import read_rgb
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.fields import get_stamp_ns

pytest.importorskip("small_gicp")


@pytest.mark.parametrize("motion", ["twist", "none"])
def test_label_leaves_no_ghost_points_behind_moving_box(cli, street, street_bag, tmp_path, motion):
    bag = street_bag(lambda index, messages: motion == "none" and messages.pop("/twist"), frames=7)
    summary = json.loads(cli("label", bag, "--out", tmp_path / "set", "--every", 3, "--json").out)
    assert summary["frames"] == 3
    assert summary["labelled_share"] > 2 * summary["sparse_share"]

    swept_mask, kernel = np.any([frame.moving for frame in street.frames], axis=0), np.ones((3, 3), np.uint8)
    for index in (0, 3, 6):
        frame, name = street.frames[index], f"{index:010d}.png"
        labels = read_depth_png(tmp_path / "set" / "groundtruth" / name)
        expected_m = np.where(frame.depth_m > 0, frame.depth_m, np.float32(1000))
        too_near = (labels > 0) & (labels < 0.95 * cv2.erode(expected_m, kernel) - 0.1)
        too_far = labels > 1.05 * cv2.dilate(expected_m, kernel) + 0.1
        vacated = swept_mask & ~frame.moving
        assert np.count_nonzero(labels[vacated]) > 100
        assert not too_near[vacated].any()
        assert too_far[frame.moving].mean() < 0.02
        assert np.median(np.abs(labels / expected_m - 1)[labels > 0]) < 0.01
        assert np.array_equal(read_rgb(tmp_path / "set" / "image" / name), frame.image)


def test_label_does_not_accumulate_across_time_gap(cli, street_bag, tmp_path):
    def insert_gap(index, messages):
        for topic in ("/twist", "/camera/camera_info", "/camera/image_raw", "/points"):
            messages[topic].header.stamp.sec += 5 * (index == 3)

    summary = json.loads(cli("label", street_bag(insert_gap), "--out", tmp_path / "set", "--json").out)
    assert (summary["frames"], summary["unaligned_frames"]) == (3, 1)
    assert "--overwrite" in cli("label", tmp_path / "street", "--out", tmp_path / "set", code=1).error

    single_frame_bag = street_bag(frames=1, name="lone")
    assert "could be aligned" in cli("label", single_frame_bag, "--out", tmp_path / "none", code=1).error
    assert not (tmp_path / "none").exists()


def test_label_output_opens_as_training_dataset(cli, street, street_bag, tmp_path):
    from depth_completion_ros.training.datasets import open_dataset

    cli("label", street_bag(frames=7), "--out", tmp_path / "set", "--neighbours", 1)
    assert len(open_dataset(tmp_path / "set", "train")) > 0
    calibration = json.loads((tmp_path / "set" / "calibration" / "0000000003.json").read_text())
    np.testing.assert_allclose(calibration["intrinsics"], street.intrinsics[[0, 1, 0, 1], [0, 1, 2, 2]])
    np.testing.assert_allclose(calibration["camera_from_lidar"], street.camera_from_lidar, atol=1e-6)


def test_label_matches_official_kitti_ground_truth(cli, shared_data, tmp_path):
    cli("label", shared_data / "kitti_raw", "--out", tmp_path, "--every", 5)
    labels = read_depth_png(tmp_path / "groundtruth" / "0000000005.png")
    official = read_depth_png(
        shared_data
        / "kitti_depth/train/2011_09_26_drive_0001_sync/proj_depth/groundtruth/image_02/0000000005.png"
    )
    errors_m = np.abs(labels - official)[(labels > 0) & (official > 0)]
    assert len(errors_m) >= 0.5 * np.count_nonzero(official)
    assert errors_m.mean() < 0.110
    assert np.median(errors_m) < 0.040


def test_label_sparse_input_excludes_occluded_points(cli, shared_data, tmp_path):
    cli("label", shared_data / "kitti_raw", "--out", tmp_path, "--every", 20, "--neighbours", 1)
    sparse, labels = (
        read_depth_png(tmp_path / part / "0000000000.png") for part in ("sparse", "groundtruth")
    )
    # An occluded point has no label, so it would fail this assertion.
    assert sparse.any() and labels[sparse > 0].all()


def test_label_with_only_an_imu_still_estimates_translation(cli, street_bag, tmp_path):
    def replace_twist_by_imu(index, messages):
        stamp_ns = get_stamp_ns(messages.pop("/twist"))
        messages["/imu"] = builders.build_imu(stamp_ns, "lidar", (0, 0, 1e-4))

    def read_labeled_scan(name, *edit):
        cli("label", street_bag(*edit, name=name), "--out", tmp_path / f"{name}_set", "--every", 2)
        return read_depth_png(tmp_path / f"{name}_set/sparse/0000000002.png")

    expected_m, actual_m = read_labeled_scan("twist"), read_labeled_scan("imu", replace_twist_by_imu)
    assert np.mean(np.abs(actual_m - expected_m)[expected_m > 0] < 0.02) > 0.8
