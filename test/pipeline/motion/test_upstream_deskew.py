"""A cloud that its producer has deskewed is moved as a whole, and a raw one point by point."""

import numpy as np
import pytest
from highway import Highway, get_rosette_beams, get_spinning_beams, make_box
from sensor_rig import get_recorder, make_pipeline, replay_events

BOXES = [make_box(12, 3, 4, 2, 1.6), make_box(20, -3, 1, 3, 3)]
MAX_ERROR_M = 0.04  # the first and last beams of a sweep may have no return, which shifts its start and end
INSTANTS_S = {"none": None, "stamp": 0.0, "start": 0.0, "middle": 0.05, "end": 0.1}


def run_drive(topic, true_instant, get_beams=lambda start_s: get_spinning_beams(16, 1), **settings):
    """Return the maximum error in m of any point, and the codes of the active faults."""
    highway = Highway(11, BOXES, get_beams)
    pipeline = make_pipeline(topics=[topic], check_alignment=False, **settings)
    frames = replay_events(pipeline, highway.make_events(0.03, 2, INSTANTS_S[true_instant]))
    assert len(frames) == 2
    errors_m = np.concatenate([highway.compute_errors_m(frame)[0] for frame in frames])
    return np.abs(errors_m).max(), [fault.code for fault in get_recorder(pipeline).faults]


def get_sparse_rosette_beams(start_s):
    return get_rosette_beams(start_s, 3000)


@pytest.mark.parametrize(
    ("topic", "true_instant"),
    [
        ("/sensing/lidar/left/pointcloud_before_sync", "start"),
        ("/sensing/lidar/front/outlier_filtered/pointcloud", "start"),
        ("/sensing/lidar/concatenated/pointcloud", "stamp"),
        ("/apollo/sensor/lidar128/compensator/PointCloud2", "end"),
        ("/cloud_registered_body", "stamp"),
        ("/lio_sam/deskew/cloud_deskewed", "stamp"),
        ("/livox/points_motion_compensated", "stamp"),
        ("/sensing/lidar/top/mirror_cropped/pointcloud_ex", "none"),
        ("/livox/points_uncompensated", "none"),
        ("/livox/not_deskewed", "none"),
    ],
)
def test_producer_is_recognized_by_topic(topic, true_instant):
    """The points of a LiDAR that does not spin give no evidence, so the name alone decides."""
    error_m, fault_codes = run_drive(topic, true_instant, get_sparse_rosette_beams)
    assert error_m < MAX_ERROR_M and not fault_codes


@pytest.mark.parametrize("instant", INSTANTS_S)
def test_deskewed_to_overrides_topic(instant):
    error_m, fault_codes = run_drive(
        "/points/deskewed", instant, get_sparse_rosette_beams, deskewed_to=instant
    )
    assert error_m < MAX_ERROR_M and not fault_codes


@pytest.mark.parametrize(
    ("topic", "true_instant", "expected_codes"),
    [
        ("/points", "none", []),
        ("/points", "start", ["deskew_doubt"]),
        ("/points", "middle", ["deskew_doubt"]),
        ("/points", "end", ["deskew_doubt"]),
        ("/points/deskewed", "end", []),
        ("/lidar/rectified/pointcloud_ex", "none", ["deskew_doubt"]),
    ],
)
def test_points_of_spinning_lidar_override_topic(topic, true_instant, expected_codes):
    error_m, fault_codes = run_drive(topic, true_instant)
    assert error_m < MAX_ERROR_M and fault_codes == expected_codes


@pytest.mark.parametrize(("true_instant", "setting"), [("none", "stamp"), ("start", "none")])
def test_setting_that_points_contradict_is_applied_with_warning(true_instant, setting):
    error_m, fault_codes = run_drive("/points", true_instant, deskewed_to=setting)
    assert error_m > 1 and fault_codes == ["deskew_doubt"]
