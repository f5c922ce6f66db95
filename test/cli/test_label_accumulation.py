"""Accumulated labels against true depth, with true poses and sparsely sampled object boundaries."""

import cv2
import numpy as np
import pytest

from depth_completion_ros.cli.label.accumulation import PosedFrame, accumulate_labels
from depth_completion_ros.cli.label.visibility import compute_depth_bounds
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.camera import Camera, unproject_depth
from depth_completion_ros.geometry.frame import Frame, Scan
from depth_completion_ros.geometry.projection import deskew_points

TARGET_INDEX = 3


def make_posed_frames(street, ring_step, has_dropout):
    height, width = street.frames[0].depth_m.shape
    camera = Camera(width, height, *street.intrinsics[[0, 1, 0, 1], [0, 1, 2, 2]])
    twist = np.array([street.speed_m_s, 0, 0, 0, 0, 0])
    for frame in street.frames:
        mask = frame.ring % ring_step == 0
        if has_dropout:
            points = deskew_points(Scan(frame.points, street.camera_from_lidar, frame.point_times_s, twist))
            box = unproject_depth(camera, frame.depth_m * frame.moving)
            mask &= ~((points > box.min(axis=0) - 0.1) & (points < box.max(axis=0) + 0.1)).all(axis=1)
        scan = Scan(frame.points[mask], street.camera_from_lidar, frame.point_times_s[mask], twist)
        pose = frame.world_from_lidar @ rigid.invert(street.camera_from_lidar)
        yield PosedFrame(Frame(frame.image, camera, (scan,)), "", deskew_points(scan), pose, 0)


@pytest.mark.parametrize("has_dropout", [False, True])
@pytest.mark.parametrize("lines", [64, 16])
def test_moving_box_has_no_ghost_points_and_no_background_labels(street, lines, has_dropout):
    neighbors, frame = list(make_posed_frames(street, 64 // lines, has_dropout)), street.frames[TARGET_INDEX]
    target = neighbors.pop(TARGET_INDEX)
    labels = accumulate_labels(target, neighbors)
    expected_m, kernel = (
        np.where(frame.depth_m > 0, frame.depth_m, np.float32(1000)),
        np.ones((3, 3), np.uint8),
    )
    vacated = np.any([other.moving for other in street.frames], axis=0) & ~frame.moving
    too_near = (labels > 0) & (labels < 0.95 * cv2.erode(expected_m, kernel) - 0.1)
    too_far = labels > 1.05 * cv2.dilate(expected_m, kernel) + 0.1
    assert np.count_nonzero(labels) > 2 * np.count_nonzero(target.visible_depth_m)
    assert not too_near[vacated].any()
    assert too_far[frame.moving].mean() < 0.01


def test_depth_bounds_mark_sparse_lines_as_scanned_but_not_holes():
    sparse = np.zeros((200, 120), np.float32)
    sparse[[*range(40, 100, 2), *range(100, 200, 12)], ::2] = 10
    sparse[50:80, 40:70] = 0
    is_scanned = compute_depth_bounds(
        sparse, Camera(120, 200, 700, 700, 60, 70), np.array([0, -1, 0])
    ).is_scanned
    assert is_scanned[115:190].all()
    assert not is_scanned[:30].any() and not is_scanned[58:72, 48:62].any()
