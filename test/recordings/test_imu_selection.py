"""Of several IMUs, topic discovery selects one that measures the LiDAR's rotation."""

import numpy as np
import pytest
from sensor_rig import make_camera_info, make_cloud, make_image, to_stamp_ns

from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry import rigid
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.recordings.topics import find_topics
from depth_completion_ros.recordings.writer import BagWriter


@pytest.fixture
def select_topics(tmp_path):
    """A function that writes a bag with IMUs {topic: frame}, and returns its TopicSelection."""

    def write_and_select(imus, **options):
        with BagWriter(tmp_path / "bag") as bag:
            for time_s in (0.0, 0.1, 0.2):
                stamp_ns = to_stamp_ns(time_s)
                gimbal_pose = rigid.exp(np.array([0, 0, 0, 0, 0, time_s]))
                links = [("lidar", "gimbal_imu", gimbal_pose), ("lidar", "repeated_imu", np.eye(4))]
                static_links = [("lidar", "fixed_imu", np.eye(4)), ("camera", "camera_imu", np.eye(4))]
                messages = {
                    "/robot/cam/image_raw": make_image(time_s),
                    "/robot/cam/camera_info": make_camera_info(time_s),
                    "/robot/top/points": make_cloud(time_s),
                    "/robot/tf": builders.build_transforms(stamp_ns, links),
                    "/robot/tf_static": builders.build_transforms(stamp_ns, static_links),
                    "/other_robot/tf": builders.build_transforms(stamp_ns, links),
                    **{name: builders.build_imu(stamp_ns, frame, (0, 0, 1)) for name, frame in imus.items()},
                }
                for topic, message in messages.items():
                    bag.write(topic, stamp_ns, message)
        with open_recording(tmp_path / "bag") as recording:
            return find_topics(recording, **options)

    return write_and_select


@pytest.mark.parametrize(
    ("imus", "expected_topic"),
    [
        ({"/imu": "unknown"}, "/imu"),
        ({"/a/imu": "camera_imu", "/b/imu": "fixed_imu", "/robot/top/imu": "unknown"}, "/b/imu"),
        ({"/a/imu": "gimbal_imu", "/b/imu": "repeated_imu"}, "/b/imu"),
        ({"/a/imu": "unknown", "/b/imu": "camera_imu"}, "/b/imu"),
        ({"/robot/imu": "fixed_imu", "/robot/top/imu": "lidar"}, "/robot/top/imu"),
        ({"/imu/data_raw": "fixed_imu", "/imu/filtered": "fixed_imu"}, "/imu/filtered"),
        ({"/cam/accel/sample": "fixed_imu", "/cam/gyro/sample": "fixed_imu"}, "/cam/gyro/sample"),
        ({"/cam/accel/sample": "fixed_imu"}, None),
        ({"/other_robot/imu": "fixed_imu"}, None),
    ],
)
def test_imu_that_is_fixed_to_the_lidar_is_selected(select_topics, imus, expected_topic):
    topics = select_topics(imus)
    assert topics.imu == expected_topic and set(topics.names) & imus.keys() == {expected_topic} - {None}


def test_named_imu_overrides_discovery(select_topics):
    assert select_topics({"/a/imu": "unknown", "/b/imu": "fixed_imu"}, imu="a/imu").imu == "/a/imu"


def test_missing_named_imu_is_reported(select_topics):
    with pytest.raises(InputError, match=r"no Imu topic /c/imu.*choose from /a/imu"):
        select_topics({"/a/imu": "unknown"}, imu="/c/imu")
