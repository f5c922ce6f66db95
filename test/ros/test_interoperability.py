"""The node against ROS's own Python libraries. Each test skips where its library is absent."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy")

from rclpy.time import Time
from ros_rig import BOX_M, POSE, assert_shows_scene, build_scene, build_transform
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation
from sensor_msgs.msg import PointField

from depth_completion_ros.geometry.transforms import TransformBuffer
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.cloud import Cloud
from depth_completion_ros.messages.image import CameraImage
from depth_completion_ros.ros.conversion import convert_to_ros

HEADER = convert_to_ros(builders.build_header(10**9, "frame"))


def require_ros_module(name):
    return pytest.importorskip(name, reason=f"needs {name} from a ROS 2 installation")


def convert_to_matrix(transform):
    t, q = transform.translation, transform.rotation
    matrix = np.eye(4)
    matrix[:3] = np.c_[Rotation.from_quat([q.x, q.y, q.z, q.w]).convert_to_matrix(), [t.x, t.y, t.z]]
    return matrix


@pytest.mark.parametrize(
    "encoding",
    ["rgb8", "bgr8", "rgba8", "bgra8", "mono8", *(f"bayer_{p}8" for p in ("rggb", "bggr", "gbrg", "grbg"))],
)
def test_image_decoding_matches_cv_bridge(encoding):
    bridge = require_ros_module("cv_bridge").CvBridge()
    shape = (12, 16, len(encoding) - 1) if encoding[:3] in ("rgb", "bgr") else (12, 16)
    message = bridge.cv2_to_imgmsg(
        np.random.default_rng(0).integers(0, 256, shape, np.uint8), encoding, HEADER
    )
    np.testing.assert_array_equal(CameraImage(message).decode_rgb(), bridge.imgmsg_to_cv2(message, "rgb8"))


@pytest.mark.parametrize(
    "pixels", [np.array([[1.5, np.nan, 3]], np.float32), np.array([[0, 65535]], np.uint16), build_scene()[0]]
)
def test_cv_bridge_decodes_built_images(pixels):
    decoded = (
        require_ros_module("cv_bridge")
        .CvBridge()
        .imgmsg_to_cv2(convert_to_ros(builders.build_image(10**9, "frame", pixels)))
    )
    assert decoded.dtype == pixels.dtype
    np.testing.assert_array_equal(decoded, pixels)


def test_cloud_decodes_sensor_msgs_py_message():
    point_cloud2 = require_ros_module("sensor_msgs_py.point_cloud2")
    fields = [
        PointField(name=n, offset=4 * i, datatype=PointField.FLOAT32, count=1) for i, n in enumerate("xyz")
    ]
    fields.append(PointField(name="ring", offset=12, datatype=PointField.UINT16, count=1))
    points = build_scene()[1]
    message = point_cloud2.create_cloud(HEADER, fields, [(*point, 7) for point in points])
    np.testing.assert_array_equal(Cloud(message).get_points(), points)


def test_transform_lookup_matches_tf2(ros):
    tf2_buffer, buffer = require_ros_module("tf2_ros").Buffer(), TransformBuffer()
    rng = np.random.default_rng(0)
    links = [
        ("base", "lidar", 0),
        ("base", "mast", 0),
        *(("mast", "camera", t * 10**8) for t in range(10, 20)),
    ]
    for parent, child, stamp_ns in links:
        values = 0.3 + np.arange(6) * stamp_ns * 1e-10 if stamp_ns else rng.normal(size=6)
        pose = [*values[:3], *Rotation.from_rotvec(values[3:]).as_quat()]
        (tf2_buffer.set_transform if stamp_ns else tf2_buffer.set_transform_static)(
            build_transform(parent, child, pose, stamp_ns), ""
        )
        buffer.add_transform(parent, child, stamp_ns, tuple(pose), not stamp_ns)
    for stamp_ns in rng.integers(10**9, 19 * 10**8, 20).tolist():
        expected = convert_to_matrix(
            tf2_buffer.lookup_transform("camera", "lidar", Time(nanoseconds=stamp_ns)).transform
        )
        np.testing.assert_allclose(buffer.lookup_transform("camera", "lidar", stamp_ns), expected, atol=1e-6)


def test_output_points_match_input_cloud_through_tf2(launch_node):
    tf2_ros, point_cloud2 = require_ros_module("tf2_ros"), require_ros_module("sensor_msgs_py.point_cloud2")
    node, rig = launch_node()
    buffer = tf2_ros.Buffer()
    listener = tf2_ros.TransformListener(buffer, node.node)
    tf2_ros.StaticTransformBroadcaster(rig.node).sendTransform(build_transform("optical", "lidar", POSE))
    clouds = node.record_output("~/points")
    rig.start_streaming()
    node.assert_becomes_true(lambda: clouds and buffer.can_transform("lidar", "optical", Time()), "points")
    assert_shows_scene(node.wait_for_depth())

    points = point_cloud2.read_points_numpy(clouds[-1], ["x", "y", "z"], skip_nans=True)
    assert len(point_cloud2.read_points(clouds[-1])) == len(points) == clouds[-1].width
    lidar_from_camera = convert_to_matrix(
        buffer.lookup_transform("lidar", clouds[-1].header.frame_id, Time()).transform
    )
    distances_m, _ = cKDTree(points @ lidar_from_camera[:3, :3].T + lidar_from_camera[:3, 3]).query(
        rig.points
    )
    assert np.mean(distances_m < 0.01) > 0.8  # the others lie at the box's edge, which is masked
    listener.unregister()


def test_example_consumer_logs_box_distance(launch_node, exit_stack):
    for name in ("message_filters", "cv_bridge", "sensor_msgs_py"):
        require_ros_module(name)
    _, rig = launch_node(extrinsics=POSE)
    rig.start_streaming()
    command = [
        "timeout",
        "90",
        sys.executable,
        Path(__file__).parents[2] / "examples" / "nearest_obstacle.py",
    ]
    example = exit_stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    exit_stack.callback(example.terminate)
    line = next(line for line in example.stderr if "nearest ahead" in line)
    assert f"{BOX_M:.2f} m (image), {BOX_M:.2f} m (points)" in line
