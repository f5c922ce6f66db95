"""One node with several cameras."""

import json
import subprocess
import sys
import textwrap
from collections import defaultdict

import pytest

pytest.importorskip("rclpy")

from diagnostic_msgs.msg import DiagnosticStatus
from ros_rig import POSE, assert_shows_scene
from sensor_msgs.msg import CameraInfo, Image

from depth_completion_ros.messages.fields import get_stamp_ns

CAMERAS = ("front", "left", "right")
# The real node, with a model that completes fewer frames than the cameras send.
SLOW_NODE_SCRIPT = """
    import time
    from depth_completion_ros.completer import DepthCompleter
    from depth_completion_ros.ros.main import main

    def complete_frame(completer, frame, complete_frame=DepthCompleter.complete_frame):
        time.sleep(0.1)
        return complete_frame(completer, frame)

    DepthCompleter.complete_frame = complete_frame
    main()
"""


def test_cameras_share_lidar_alternate_frames_and_fail_independently(launch_node, find_executable, tmp_path):
    topics = [f"/cam/{camera}/image" for camera in CAMERAS]
    poses = {f"{camera}.extrinsics": POSE for camera in CAMERAS}
    command = [sys.executable, "-c", textwrap.dedent(SLOW_NODE_SCRIPT)]
    node, rig = launch_node(command=command, image_topics=topics, record_depth=False, **poses)
    active_cameras, depths = set(CAMERAS), defaultdict(list)
    for camera in CAMERAS:
        for name, message_class in (("image", Image), ("camera_info", CameraInfo)):
            rig.publishers[camera, name] = rig.node.create_publisher(
                message_class, f"/cam/{camera}/{name}", 10
            )
        node.subscribe_to_output(
            "~/depth/image", lambda message, camera=camera: depths[camera].append(message), camera
        )

    def copy_to_each_camera(messages):
        for name in ("camera_info", "image"):
            message = messages.pop(name)
            messages.update({(camera, name): message for camera in active_cameras.copy()})

    def get_counters(key):
        values = [
            {entry.key: entry.value for entry in node.camera_statuses[camera].values} for camera in CAMERAS
        ]
        return [int(diagnostics.get(key, 0)) for diagnostics in values]

    rig.modify_messages = copy_to_each_camera
    rig.start_streaming()
    node.assert_becomes_true(lambda: all(depths[camera] for camera in CAMERAS), "depth of every camera")
    assert node.node.count_subscribers("/points") == 1
    node.wait_for_next_status()
    initial_counts = get_counters("frames_published")
    node.assert_becomes_true(
        lambda: sum(get_counters("frames_published")) >= sum(initial_counts) + 15, "frames"
    )
    frame_counts = [
        final - initial
        for final, initial in zip(get_counters("frames_published"), initial_counts, strict=True)
    ]
    assert max(frame_counts) - min(frame_counts) <= 2 and min(get_counters("dropped_superseded")) > 0
    for camera in CAMERAS:
        assert_shows_scene(depths[camera][-1])

    assert node.set_parameter("left.output_scale", 0.5).successful
    assert "set it for each" in node.set_parameter("extrinsics", POSE).reason
    node.assert_becomes_true(lambda: depths["left"][-1].width == 80, "smaller depth")
    assert depths["front"][-1].width == 160

    active_cameras.remove("right")
    node.assert_becomes_true(
        lambda: node.camera_statuses["right"].level == DiagnosticStatus.ERROR, "fault of one camera"
    )
    assert node.camera_statuses["front"].level != DiagnosticStatus.ERROR
    assert get_stamp_ns(depths["front"][-1]) > get_stamp_ns(depths["right"][-1]) + 10**9

    doctor_command = [find_executable("depth-completion"), "doctor", "--json", "--seconds", "1"]
    active_cameras.add("right")
    report = json.loads(
        subprocess.run(doctor_command, capture_output=True, text=True, cwd=tmp_path, timeout=300).stdout
    )
    assert report["healthy"] and any(
        note.startswith("left: ") and "80x60" in note for note in report["notes"]
    ), report
    assert len(list(tmp_path.glob("overlay_*.png"))) == 3
