"""The output topics of the installed node."""

import re
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml

pytest.importorskip("rclpy")

from rclpy.qos import DurabilityPolicy, QoSCompatibility, QoSProfile, ReliabilityPolicy, qos_check_compatible
from ros_rig import BOX_M, CAMERA, LATCHED, POSE, WALL_M, assert_shows_scene, build_transform
from scipy.spatial import cKDTree
from sensor_msgs.msg import CompressedImage, PointCloud2
from tf2_msgs.msg import TFMessage

from depth_completion_ros.messages.builders import get_pixels
from depth_completion_ros.messages.fields import get_stamp_ns
from depth_completion_ros.pipeline.outputs import topics as outputs

OUTPUTS = {f"~/{name}" for name in outputs.OUTPUTS}
RVIZ_CONFIG = yaml.safe_load((Path(__file__).parents[2] / "config" / "depth_completion.rviz").read_text())


def wait_for_frame(node):
    """Return each output's message for the latest stamp that all outputs share."""
    for name in OUTPUTS - node.messages_by_output.keys():
        node.record_output(name)

    def find_common_stamps():
        return set.intersection(
            *({get_stamp_ns(m) for m in node.messages_by_output[name].copy()} for name in OUTPUTS)
        )

    node.assert_becomes_true(find_common_stamps, "frame on every output")
    stamp_ns = max(find_common_stamps())
    return {
        name: next(m for m in node.messages_by_output[name].copy() if get_stamp_ns(m) == stamp_ns)
        for name in OUTPUTS
    }


def test_outputs_are_consistent_with_extrinsics_from_tf(launch_node):
    node, rig = launch_node()
    sent_stamps = []
    rig.modify_messages = lambda messages: sent_stamps.append(get_stamp_ns(messages["image"]))
    rig.publish_static_tf().start_streaming()
    frame = wait_for_frame(node)

    planner = frame.pop("~/planner_points")
    assert planner.header.frame_id == "lidar" and planner.fields[3].name == "measured"
    points, measured = np.hsplit(np.frombuffer(planner.data, np.float32).reshape(-1, 4), [3])
    assert cKDTree(rig.points).query(points[measured[:, 0] == 1])[0].max() < 1e-4
    assert 0.1 < measured.mean() < 0.5 and np.median(points[:, 0]) == pytest.approx(WALL_M + 0.2, abs=0.1)

    for name, message in frame.items():
        assert message.header.frame_id == "optical" and get_stamp_ns(message) in sent_stamps
        assert name == "~/points" or (message.width, message.height) == (160, 120)
    encodings = {name: message.encoding for name, message in frame.items() if hasattr(message, "encoding")}
    assert encodings == {
        "~/depth/image": "32FC1",
        "~/depth/image_raw": "16UC1",
        "~/confidence": "32FC1",
        "~/dense/image": "32FC1",
        "~/color/image": "rgb8",
        "~/preview": "rgb8",
        "~/overlay": "rgb8",
    }
    assert_shows_scene(frame["~/depth/image"])
    depth_m = get_pixels(frame["~/depth/image"])
    assert not np.isinf(depth_m).any() and not (depth_m <= 0).any()
    np.testing.assert_allclose(
        get_pixels(frame["~/depth/image_raw"]), np.nan_to_num(depth_m) * 1000, atol=0.51
    )
    confidence = get_pixels(frame["~/confidence"])
    assert confidence.min() >= 0 and confidence.max() <= 1
    np.testing.assert_array_equal(get_pixels(frame["~/color/image"]), rig.image)
    np.testing.assert_array_equal(get_pixels(frame["~/preview"]).any(2), np.isfinite(depth_m))
    is_drawn = (get_pixels(frame["~/overlay"]) != rig.image).any(2)
    assert is_drawn[48::4, ::2].all() and not is_drawn[:46].any()

    dense_m, is_certain = get_pixels(frame["~/dense/image"]), confidence >= 0.15
    assert np.isfinite(dense_m).all() and np.isnan(depth_m).any()
    np.testing.assert_array_equal(dense_m[is_certain], depth_m[is_certain])

    info = frame["~/depth/camera_info"]
    assert frame["~/dense/camera_info"] == info
    assert list(info.p) == [120, 0, 79.5, 0, 0, 120, 59.5, 0, 0, 0, 1, 0] and not any(info.d)
    np.testing.assert_array_equal(np.reshape(info.k, (3, 3)), np.reshape(info.p, (3, 4))[:, :3])

    cloud = frame["~/points"]
    assert [field.name for field in cloud.fields] == ["x", "y", "z", "rgb"]
    rows = np.frombuffer(cloud.data, np.float32).reshape(-1, 4)
    u, v = (np.rint(rows[:, :2] / rows[:, 2:3] * 120 + (79.5, 59.5)).astype(int)).T
    np.testing.assert_array_equal(rows[:, 2], depth_m[v, u])
    np.testing.assert_array_equal(rows.view(np.uint8)[:, 14:11:-1], rig.image[v, u])
    assert len(rows) > 0.9 * np.isfinite(depth_m).sum()
    is_between_surfaces = (rows[:, 2] > BOX_M + 0.5) & (rows[:, 2] < WALL_M - 0.5)
    assert is_between_surfaces[v > 48].mean() < 0.005

    node.assert_becomes_true(lambda: float(node.diagnostics["output_rate_hz"]) > 0, "rates")
    for key in ("image_rate_hz", "cloud_rate_hz", "latency_p50_ms", "latency_p99_ms"):
        assert float(node.diagnostics[key]) > 0
    assert float(node.diagnostics["pairing_error_ms"]) == 0
    assert float(node.diagnostics["coverage"]) == pytest.approx(np.isfinite(depth_m).mean(), abs=0.05)
    assert node.diagnostics["device"] in node.log and re.search("cpu|cuda", node.diagnostics["device"], re.I)
    maps = Path(f"/proc/{node.process.pid}/maps").read_text()
    segments = set(re.findall(r"/dev/shm/fast\w+", maps))
    assert node.process.stop(signal.SIGINT) == 0 and "Traceback" not in node.log
    assert len([path for path in segments if Path(path).exists()]) < max(
        len(segments), 1
    )  # its own are unlinked


def test_default_model_publishes_depth_for_remapped_topics(launch_node):
    topics = {"image": "/front/image_raw", "points": "/roof/points"}
    node, rig = launch_node(remappings=topics, model="default", extrinsics=POSE)
    rig.advertise(**topics, camera_info="/front/camera_info").start_streaming()
    assert_shows_scene(node.wait_for_depth(), tolerance=0.03)
    assert node.process.stop(signal.SIGTERM) == 0 and "Traceback" not in node.log


def test_node_accepts_compressed_images_and_two_lidars(launch_node):
    node, rig = launch_node(points_topics=["points", "second"])
    rig.advertise().node.destroy_publisher(rig.publishers["image"])
    rig.publishers["image"] = rig.node.create_publisher(CompressedImage, "image/compressed", 10)
    rig.publishers["second"] = rig.node.create_publisher(PointCloud2, "second", 10)
    png = cv2.imencode(".png", rig.image[..., ::-1])[1].tobytes()
    all_points = rig.points

    def split_cloud(messages):
        messages["image"] = CompressedImage(header=messages["image"].header, format="png", data=png)
        for name, side in (
            ("points", 1),
            ("second", -1),
        ):  # the box is on the left, the bare wall on the right
            rig.points = all_points[side * all_points[:, 1] > 0]
            messages[name] = rig.build_messages(get_stamp_ns(messages["image"]))["points"]
        messages["second"].header.frame_id = "second"

    rig.modify_messages = split_cloud
    rig.publish_static_tf(
        build_transform("optical", "lidar", POSE), build_transform("optical", "second", POSE)
    ).start_streaming()
    # One LiDAR may be discovered seconds before the other, and its frames use only its points until then.
    node.retry_assertion(lambda: assert_shows_scene(node.wait_for_depth()))
    np.testing.assert_array_equal(get_pixels(wait_for_frame(node)["~/color/image"]), rig.image)


def test_right_stereo_camera_frame_is_published_to_tf(launch_node):
    node, rig = launch_node()
    transforms = []
    node.node.create_subscription(TFMessage, "/tf_static", lambda m: transforms.extend(m.transforms), LATCHED)

    def set_right_baseline(messages):
        messages["camera_info"].p[3] = -0.5 * CAMERA.fx

    rig.modify_messages = set_right_baseline
    rig.publish_static_tf(build_transform("optical", "lidar", [POSE[0] + 0.5, *POSE[1:]])).start_streaming()
    depth = node.wait_for_depth()
    assert_shows_scene(depth)
    node.assert_becomes_true(
        lambda: any(t.child_frame_id == depth.header.frame_id for t in transforms), "frame in TF"
    )
    camera_transform = next(t for t in transforms if t.child_frame_id == depth.header.frame_id)
    assert (
        camera_transform.header.frame_id == "optical"
        and camera_transform.transform.translation.x == pytest.approx(0.5)
    )


def test_rviz_config_matches_the_node(launch_node):
    from depth_completion_ros.cli.demo.street_bag import LIDAR_FRAME
    from depth_completion_ros.recordings import kitti_recording

    node, rig = launch_node()
    frame = RVIZ_CONFIG["Visualization Manager"]["Global Options"]["Fixed Frame"]
    assert frame == LIDAR_FRAME == kitti_recording._LIDAR
    rig.modify_messages = lambda messages: setattr(messages["points"].header, "frame_id", frame)
    rig.publish_static_tf(build_transform("optical", frame, POSE)).start_streaming()
    messages = {f"/depth_completion{name[1:]}": message for name, message in wait_for_frame(node).items()}
    assert {message.header.frame_id for message in messages.values()} == {"optical", frame}

    expected_topics = []
    displays = {display["Name"]: display for display in RVIZ_CONFIG["Visualization Manager"]["Displays"]}
    for display in displays.values():
        type_name = display["Class"].rpartition("/")[2]
        if type_name != "DepthCloud":
            expected_topics.append((display["Topic"]["Value"], type_name, display["Topic"]))
            continue
        depth, color = display["Depth Map Topic"], display["Color Image Topic"]
        camera_info = depth.rpartition("/")[0] + "/camera_info"
        expected_topics += [
            (depth, "Image", display),
            (color, "Image", display),
            (camera_info, "CameraInfo", display),
        ]
        assert (messages[depth].encoding, messages[color].encoding) == ("32FC1", "rgb8")
        assert messages[depth].step == 4 * messages[depth].width == 4 * messages[color].width
    assert all(displays[name]["Enabled"] for name in ("Dense depth", "LiDAR", "Preview"))
    for topic, type_name, policies in expected_topics:
        (publisher,) = node.node.get_publishers_info_by_topic(topic)
        requested_qos = QoSProfile(
            depth=1,
            reliability=ReliabilityPolicy[policies["Reliability Policy"].upper().replace(" ", "_")],
            durability=DurabilityPolicy[
                policies.get("Durability Policy", "Volatile").upper().replace(" ", "_")
            ],
        )
        assert publisher.topic_type == f"sensor_msgs/msg/{type_name}"
        assert qos_check_compatible(publisher.qos_profile, requested_qos)[0] != QoSCompatibility.ERROR
