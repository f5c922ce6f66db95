"""Topic discovery selects unambiguous topics, and raises an error for ambiguous ones."""

from pathlib import Path

import numpy as np
import pytest

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings import Recording, open_recording
from depth_completion_ros.recordings.records import BuiltRecord
from depth_completion_ros.recordings.topics import find_topics
from depth_completion_ros.recordings.writer import BagWriter

TYPES = {
    "compressed": builders.COMPRESSED_IMAGE,
    "info": builders.CAMERA_INFO,
    "image": builders.IMAGE,
    "points": builders.CLOUD,
    "odom": builders.ODOMETRY,
    "vel": builders.TWIST,
    "tf": builders.TF,
}
BASE_TOPICS = "/cam/image_raw /cam/camera_info /points"


class FakeRecording(Recording):
    """A recording whose topic types follow from the names. A topic's frame_id is its last character."""

    def __init__(self, names):
        super().__init__(Path("drive"))
        for name in names.split():
            self._add_topic(
                name, next(type_name for keyword, type_name in TYPES.items() if keyword in name), 1
            )

    def _read_stored(self, names, since_ns):
        (name,) = names
        yield BuiltRecord(
            self.topics[name], 0, lambda: builders.build_image(1, name[-1], np.zeros((1, 1), "u1"))
        )


@pytest.mark.parametrize(
    ("names", "image", "info"),
    [
        (BASE_TOPICS, "/cam/image_raw", "/cam/camera_info"),
        (
            f"{BASE_TOPICS} /cam/image_rect_color /cam/image_mono /cam/image_raw/compressed",
            "/cam/image_raw",
            None,
        ),
        ("/cam/image/compressed /cam/camera_info /points", "/cam/image/compressed", None),
        (f"{BASE_TOPICS} /ouster/range_image /ouster/signal_image /debug/image", "/cam/image_raw", None),
        (
            f"{BASE_TOPICS} /d435/depth/image_rect_raw /d435/depth/camera_info /d435/depth/color/points",
            "/cam/image_raw",
            None,
        ),
        (
            "/depth_cam/color/image_raw /depth_cam/color/camera_info /points",
            "/depth_cam/color/image_raw",
            None,
        ),
        (
            "/video/image_a /calibration/info_a /calibration/info_b /points",
            "/video/image_a",
            "/calibration/info_a",
        ),
        (
            "/k/camera_gray_left/image /k/camera_gray_left/camera_info /points "
            "/k/camera_color_left/image /k/camera_color_left/camera_info",
            "/k/camera_color_left/image",
            "/k/camera_color_left/camera_info",
        ),
    ],
)
def test_find_topics_selects_camera_image_and_info(names, image, info):
    selection = find_topics(FakeRecording(names))
    assert (selection.image, selection.points) == (image, ("/points",))
    assert info in (None, selection.camera_info)


@pytest.mark.parametrize(
    ("names", "arguments", "message"),
    [
        ("/points /ouster/nearir_image", {}, "no camera image topic.*/ouster/nearir_image"),
        ("/cam/image_raw", {}, "no LiDAR topic"),
        ("/cam/image_raw /points", {}, "no CameraInfo topic for /cam/image_raw.*--calibration"),
        (
            f"{BASE_TOPICS} /rear/image_raw /rear/camera_info",
            {},
            "--image from /cam/image_raw, /rear/image_raw",
        ),
        (f"{BASE_TOPICS} /left/points", {}, "--points.*/left/points, /points"),
        (BASE_TOPICS, {"image": "/typo"}, "no image topic /typo; choose from /cam/image_raw"),
        (BASE_TOPICS, {"points": ["/cam/image_raw"]}, "no PointCloud2 topic"),
        (BASE_TOPICS, {"odometry": "/odom"}, "none of that type"),
    ],
)
def test_find_topics_error_names_missing_or_ambiguous_topic(names, arguments, message):
    with pytest.raises(InputError, match=message):
        find_topics(FakeRecording(names), **arguments)


def test_all_lidars_selects_distinct_frames_and_rejects_duplicates():
    camera = "/cam/image_raw /cam/camera_info"
    selection = find_topics(
        FakeRecording(f"{camera} /points_a /points_b /points_filtered_c /map_points"), all_lidars=True
    )
    assert selection.points == ("/points_a", "/points_b")
    with pytest.raises(InputError, match="--points"):
        find_topics(FakeRecording(f"{camera} /points_a /first/points_a"), all_lidars=True)


def test_find_topics_excludes_tf_of_other_robot():
    selection = find_topics(
        FakeRecording("/r1/cam/image /r1/cam/camera_info /points /r1/tf /r2/tf /tf_static")
    )
    assert (selection.tf, selection.tf_static) == (("/r1/tf",), ("/tf_static",))


def test_find_topics_uses_explicit_names():
    recording = FakeRecording(
        f"{BASE_TOPICS} /rear/image_raw/compressed /rear/camera_info /left/points /tf /tf_static"
    )
    selection = find_topics(recording, image="rear/image_raw", points=["left/points", "/points"])
    assert selection.names == [
        *("/rear/image_raw/compressed", "/rear/camera_info", "/left/points", "/points", "/tf", "/tf_static")
    ]


@pytest.mark.parametrize(
    ("names", "odometry", "twist"),
    [
        ("/odom /wheel/vel", "/odom", "/wheel/vel"),
        ("/cmd_vel /wheel/vel", None, "/wheel/vel"),
        ("/cmd_vel /gps/vel /vel", None, None),
        ("/kitti/oxts/gps/vel", None, "/kitti/oxts/gps/vel"),
        ("/wheel/odom /visual/odom", None, None),
    ],
)
def test_find_topics_selects_only_measured_ego_motion(names, odometry, twist):
    selection = find_topics(FakeRecording(f"{BASE_TOPICS} {names}"))
    assert (selection.odometry, selection.twist) == (odometry, twist)


@pytest.mark.parametrize(
    ("names", "expected_topic", "note"),
    [
        (
            "/concatenated/points /localization/util/downsample/points",
            "/concatenated/points",
            "Skipped /loc",
        ),
        ("/top/points /concatenated/points", "/top/points", "/concatenated/points (a processed copy)"),
        ("/voxel_points /d435/depth/points /map_points", "/voxel_points", "/map_points (no LiDAR scan)"),
        ("/d435/depth/points /radar/points", "/d435/depth/points", "is a depth camera's cloud"),
    ],
)
def test_find_topics_prefers_raw_cloud_and_reports_skipped_topics(names, expected_topic, note):
    selection = find_topics(FakeRecording(f"/cam/image /cam/camera_info {names}"), all_lidars=True)
    assert selection.points == (expected_topic,) and note in " ".join(selection.notes)


def test_cloud_is_classified_by_fields_and_frame_id(tmp_path):
    xyz = dict.fromkeys("xyz", np.ones(3))
    with BagWriter(tmp_path / "bag") as bag:
        bag.write("/image", 1, builders.build_image(1, "camera", np.zeros((1, 1), "u1")))
        bag.write("/a", 1, builders.build_cloud(1, "front", **xyz, doppler=np.ones(3)))
        bag.write("/b", 1, builders.build_cloud(1, "color_optical_frame", **xyz))
        bag.write("/c", 1, builders.build_cloud(1, "map", **xyz))
        bag.write("/d", 1, builders.build_cloud(1, "top", **xyz))
        bag.write("/e", 1, builders.build_cloud(1, "events", u=np.ones(3)))
    with open_recording(tmp_path / "bag") as recording:
        assert find_topics(recording, need_camera_info=False, all_lidars=True).points == ("/d",)


@pytest.mark.parametrize(
    ("names", "stored_type", "advice"),
    [
        ("/image", "sensor_msgs/msg/LaserScan", "one plane"),
        ("/image", "point_cloud_interfaces/msg/CompressedPointCloud2", "point_cloud_transport"),
        ("/image /camera/depth/points", "ouster_sensor_msgs/msg/PacketMsg", "ouster_ros"),
        ("/image /radar/points", "pandar_msgs/msg/PandarScan", "Hesai"),
        ("/points", "theora_image_transport/msg/Packet", "image_transport"),
    ],
)
def test_unsupported_type_error_includes_advice(names, stored_type, advice):
    recording = FakeRecording(names)
    recording._add_topic("/sensor", stored_type, 1)
    with pytest.raises(InputError, match=f"/sensor is {stored_type}: .*{advice}"):
        find_topics(recording, need_camera_info=False)


@pytest.mark.parametrize(
    ("names", "expected_tf", "expected_tf_static"),
    [
        ("/r1/points /r1/tf /r1/tf_static /r2/tf /r2/tf_static", ("/r1/tf",), ("/r1/tf_static",)),
        ("/points /tf /robot/tf_static", ("/tf",), ("/robot/tf_static",)),
        ("/r1/points /r1/tf /r2/tf_static", ("/r1/tf",), ()),
    ],
)
def test_find_topics_selects_tf_in_robot_namespace(names, expected_tf, expected_tf_static):
    selection = find_topics(FakeRecording(f"/cam/image /cam/camera_info {names}"))
    assert (selection.tf, selection.tf_static) == (expected_tf, expected_tf_static)
