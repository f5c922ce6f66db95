"""The layouts of KITTI-360, KITTI tracking and SUSTechPOINTS, and the errors about directories."""

import json
import shutil

import cv2
import numpy as np
import pytest

from depth_completion_ros.calibration.formats import read_calibration
from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.rigid import from_pose
from depth_completion_ros.geometry.transforms import TransformBuffer
from depth_completion_ros.messages.fields import get_stamp_ns, get_transform_values
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.recordings.topics import find_topics, require_extrinsics
from depth_completion_ros.settings import Settings

K = np.array([[40.0, 0, 16], [0, 40, 8], [0, 0, 1]])
CAMERA_FROM_LIDAR = from_pose([0.1, -0.2, -0.3, 0.5, -0.5, 0.5, 0.5])
LIDAR_FROM_IMU = from_pose([-0.8, 0.3, -0.9, 1, 0, 0, 0])
RECTIFICATION = from_pose([0, 0, 0, 0, 0, 0.28, 0.96])
BASELINE = from_pose([-0.5, 0, 0, 0, 0, 0, 1])
DRIVE = "2013_05_28_drive_0007_sync"


def format_values(matrix):
    return " ".join(map(str, np.ravel(matrix)))


def write_files(root, contents):
    """Write `contents` by relative path. Images and scans are generated from their suffixes."""
    for name, text in contents.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".png":
            cv2.imwrite(str(path), np.zeros((16, 32, 3), np.uint8))
        else:
            path.write_bytes(np.ones((5, 4), "<f4").tobytes() if path.suffix == ".bin" else text.encode())
    return root


def read_transforms(recording):
    transforms = TransformBuffer()
    for record in recording.read_records(["/tf", "/tf_static"]):
        for link in record.get_message().transforms:
            frames = link.header.frame_id, link.child_frame_id
            transforms.add_transform(*frames, get_stamp_ns(link), get_transform_values(link), static=True)
    return transforms


@pytest.fixture
def kitti360(tmp_path):
    cameras = [
        f"S_rect_0{i}: 32 16\nP_rect_0{i}: {format_values(K @ pose[:3])}"
        for i, pose in enumerate((np.eye(4), BASELINE))
    ]
    imu_from_camera = np.linalg.inv(CAMERA_FROM_LIDAR @ LIDAR_FROM_IMU)
    contents = {
        "calibration/perspective.txt": "\n".join(
            [*cameras, f"R_rect_00: {format_values(RECTIFICATION[:3, :3])}"]
        ),
        "calibration/calib_cam_to_velo.txt": format_values(np.linalg.inv(CAMERA_FROM_LIDAR)[:3]),
        "calibration/calib_cam_to_pose.txt": f"image_00: {format_values(imu_from_camera[:3])}",
        f"data_poses/{DRIVE}/poses.txt": f"1 {format_values(BASELINE[:3])}\n",
        f"data_3d_raw/{DRIVE}/velodyne_points/timestamps.txt": "1970-01-01 00:00:07.0\n1970-01-01 00:00:07.1",
        f"data_3d_raw/{DRIVE}/velodyne_points/data/0000000001.bin": "",
        **{f"data_2d_raw/{DRIVE}/image_0{index}/data_rect/0000000001.png": "" for index in (0, 1)},
    }
    return write_files(tmp_path, contents)


@pytest.mark.parametrize("source", ["", "data_2d_raw", f"data_2d_raw/{DRIVE}", f"data_3d_raw/{DRIVE}"])
def test_kitti360_gives_rectified_cameras_and_poses(kitti360, source):
    with open_recording(kitti360 / source) as recording:
        assert find_topics(recording).image == "/kitti/camera_color_left/image_raw"
        assert recording.get_frame_number(7_100_000_000) == 1
        lookup_transform = read_transforms(recording).lookup_transform
    expected = RECTIFICATION @ CAMERA_FROM_LIDAR
    assert np.allclose(lookup_transform("camera_color_left", "velodyne"), expected)
    assert np.allclose(lookup_transform("camera_color_right", "velodyne"), BASELINE @ expected)
    assert np.allclose(lookup_transform("velodyne", "world"), LIDAR_FROM_IMU @ np.linalg.inv(BASELINE))


@pytest.mark.parametrize(("distance_m", "expected"), [(0.8, [0, 0.2, 0.4]), (40, [0])])
def test_kitti360_poses_are_interpolated_across_short_gaps(kitti360, distance_m, expected):
    lines = f"0 1 0 0 0 0 1 0 0 0 0 1 0\n4 1 0 0 {distance_m} 0 1 0 0 0 0 1 0\n"
    with open_recording(write_files(kitti360, {f"data_poses/{DRIVE}/poses.txt": lines})) as recording:
        links = [record.get_message().transforms[0] for record in recording.read_records(["/tf"])]
    assert [link.transform.translation.x for link in links] == pytest.approx(expected)


def test_kitti360_calibration_file_defaults_to_camera_0_and_names_fisheye(kitti360):
    path = kitti360 / "calibration/perspective.txt"
    assert np.allclose(from_pose(read_calibration(path).lidar_pose), RECTIFICATION @ CAMERA_FROM_LIDAR)
    with pytest.raises(InputError, match="MEI"):
        read_calibration(f"{path}#2")


@pytest.mark.parametrize(
    ("removed", "expected"),
    [
        ("calibration", "no calibration/perspective.txt"),
        ("data_3d_raw", "no scan files"),
        ("data_2d_raw", "no image files"),
    ],
)
def test_incomplete_kitti360_error_names_files(kitti360, removed, expected):
    shutil.rmtree(kitti360 / removed)
    with pytest.raises(InputError, match=expected):
        find_topics(open_recording(kitti360))


def write_tracking_sequence(root, name):
    matrices = {
        "P2:": K @ BASELINE[:3],
        "R_rect": RECTIFICATION[:3, :3],
        "Tr_velo_cam": CAMERA_FROM_LIDAR[:3],
        "Tr_imu_velo": LIDAR_FROM_IMU[:3],
    }
    oxts = [format_values([49, 8, 100, *[0] * 5, speed, *[0] * 21]) for speed in (3, 4, 5)]
    contents = {
        f"calib/{name}.txt": "\n".join(f"{key} {format_values(matrix)}" for key, matrix in matrices.items()),
        f"oxts/{name}.txt": "\n".join(oxts),
        **{f"image_02/{name}/00000{number}.png": "" for number in (0, 1, 2)},
        **{f"velodyne/{name}/00000{number}.bin": "" for number in (0, 2)},
    }
    write_files(root / "training", contents)


@pytest.mark.parametrize("source", ["", "training", "training/image_02/0004", "training/velodyne/0004"])
def test_kitti_tracking_gives_camera_and_velocity(tmp_path, source):
    write_tracking_sequence(tmp_path, "0004")
    with open_recording(tmp_path / source) as recording:
        topics = find_topics(recording)
        assert [r.get_message().twist.linear.x for r in recording.read_records([topics.twist])] == [3, 5]
        assert [recording.get_frame_number(r.time_ns) for r in recording.read_records(topics.points)] == [
            0,
            2,
        ]
        info = recording.read_first_message(topics.camera_info)
        actual = read_transforms(recording).lookup_transform("camera_color_left", "base_link")
    assert (info.width, info.height, info.k.tolist()) == (32, 16, K.ravel().tolist())
    assert np.allclose(actual, BASELINE @ RECTIFICATION @ CAMERA_FROM_LIDAR @ LIDAR_FROM_IMU)


def test_kitti_tracking_with_several_sequences_lists_them(tmp_path):
    write_tracking_sequence(tmp_path, "0004")
    write_tracking_sequence(tmp_path, "0011")
    with pytest.raises(InputError, match=r"2 recordings.*velodyne/0004, velodyne/0011"):
        open_recording(tmp_path / "training")


@pytest.fixture
def scene(tmp_path):
    """A scene with two cameras, of which only `left` is calibrated."""
    calibration = {"extrinsic": CAMERA_FROM_LIDAR.ravel().tolist(), "intrinsic": K.ravel().tolist()}
    names = "camera/left/12.png", "camera/rear/12.png", "lidar/12.bin", "radar/front/12.bin"
    return write_files(
        tmp_path, dict.fromkeys(names, "") | {"calib/camera/left.json": json.dumps(calibration)}
    )


def test_nested_camera_directory_has_its_calibration(scene):
    with open_recording(scene) as recording:
        topics = find_topics(recording)
        require_extrinsics(recording, topics, Settings())
        assert (topics.image, topics.points) == ("/camera_left/image/compressed", ("/lidar/points",))
        assert recording.read_first_message(topics.camera_info).k.tolist() == K.ravel().tolist()
        actual = read_transforms(recording).lookup_transform("camera_left_optical", "lidar")
    assert np.allclose(actual, CAMERA_FROM_LIDAR)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"need_camera_info": False},
            "2 image directories; choose with --image from camera/left, camera/rear",
        ),
        ({"image": "camera/top"}, "not one of the image directories.*camera/left, camera/rear"),
        ({"image": "camera/rear"}, "no calibration file.*camera/rear.*--calibration"),
        ({"image": "camera/rear", "need_camera_info": False}, "pose of the scans.*--extrinsics"),
    ],
)
def test_directory_errors_name_files(scene, options, expected):
    with open_recording(scene) as recording, pytest.raises(InputError, match=expected) as error:
        require_extrinsics(recording, find_topics(recording, **options), Settings())
    assert "topic" not in str(error.value) and "TF" not in str(error.value)


def test_sensors_of_separate_scenes_are_not_combined(tmp_path):
    names = [f"{scene}/{name}" for scene in ("day", "night") for name in ("images/1.png", "scans/1.bin")]
    with pytest.raises(InputError, match=r"2 recordings.*day, night"):
        open_recording(write_files(tmp_path, dict.fromkeys(names, "")))
