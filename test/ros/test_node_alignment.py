"""The alignment check in the running node."""

from itertools import count

import edge_rig

from depth_completion_ros.calibration.alignment.result import format_pose
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.fields import get_stamp_ns


def stream_box_scene(rig, render_image=edge_rig.render_image):
    from depth_completion_ros.ros.conversion import convert_to_ros

    frame_indices = count()

    def replace_with_box_scene(messages):
        stamp_ns, index = get_stamp_ns(messages["points"]), next(frame_indices) % 7
        x, y, z = edge_rig.simulate_scan(index)
        info = builders.build_camera_info(stamp_ns, "optical", **edge_rig.CAMERA.to_camera_info_fields())
        messages["camera_info"] = convert_to_ros(info)
        messages["image"] = convert_to_ros(builders.build_image(stamp_ns, "optical", render_image(index)))
        messages["points"] = convert_to_ros(builders.build_cloud(stamp_ns, "lidar", x=x, y=y, z=z))

    rig.modify_messages = replace_with_box_scene
    rig.start_streaming()


def test_idle_node_detects_wrong_extrinsics_and_recovers(launch_node):
    node, rig = launch_node(record_depth=False, extrinsics=format_pose(edge_rig.rotate_extrinsics(roll=180)))
    stream_box_scene(rig)
    node.wait_for_fault("do not lie on the image", "upside down")
    assert node.diagnostics["alignment"] == "misaligned"
    assert node.set_parameter("extrinsics", format_pose(edge_rig.CAMERA_FROM_LIDAR)).successful
    node.assert_becomes_true(lambda: node.diagnostics["alignment"] == "aligned", "alignment result")
    assert "error_misaligned" not in node.diagnostics


def test_node_publishes_no_depth_for_refuted_geometry_in_darkness_until_it_fits(launch_node):
    node, rig = launch_node(extrinsics=format_pose(edge_rig.CAMERA_FROM_LIDAR))
    condition, dark_images = "flipped", []

    def render_image(index):
        image = edge_rig.render_image(index)
        if condition == "dark":
            dark_images.append(index)
            return image * 0
        return image[:, ::-1].copy() if condition == "flipped" else image

    stream_box_scene(rig, render_image)
    node.wait_for_fault("do not lie on the image", "flipped")
    condition = "dark"
    node.assert_becomes_true(lambda: len(dark_images) > 70, "a window of only dark images")
    node.assert_no_depth()
    assert node.diagnostics["alignment"] == "misaligned"
    condition = "correct"
    node.assert_becomes_true(lambda: node.diagnostics["alignment"] == "aligned", "alignment result")
    node.wait_for_depth()
