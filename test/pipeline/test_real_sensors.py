import cv2
import numpy as np
import pytest
from sensor_rig import (
    get_recorder,
    make_camera_info,
    make_cloud,
    make_pipeline,
    make_static_transforms,
    process_pair,
    to_stamp_ns,
)

from depth_completion_ros.calibration.kitti_files import read_kitti_calibration
from depth_completion_ros.geometry import rigid
from depth_completion_ros.geometry.frame import is_return
from depth_completion_ros.geometry.projection import project_frame
from depth_completion_ros.io.yaml_files import read_yaml
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.cloud import Cloud
from depth_completion_ros.messages.image import CameraImage
from depth_completion_ros.pipeline.pipeline import Pipeline
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.settings import Settings

DAY = "kitti_raw/2011_09_26"
DRIVE = f"{DAY}/2011_09_26_drive_0001_sync"
KITTI2BAG = "bags/kitti2bag_0001_frames_5_to_7.bag"
REFERENCE_DIRECTORY = "kitti_depth/train/2011_09_26_drive_0001_sync/proj_depth/velodyne_raw/image_02"
RIGS = [
    "acfr_vlp16_fisheye",
    "ddad_luminar",
    "nuscenes_hdl32",
    "opencalib_64",
    "rellis_os1_64",
    "rellis_vlp32",
]


def read_messages(path, message_type):
    with open_recording(path) as recording:
        return [
            record.get_message() for record in recording.read_records() if record.topic.type == message_type
        ]


def read_frames(path, excluded_type="", **settings):
    pipeline = Pipeline(Settings(**settings))
    handlers = {
        builders.IMAGE: pipeline.add_image,
        builders.CLOUD: pipeline.add_cloud,
        builders.CAMERA_INFO: pipeline.add_camera_info,
        builders.TF: pipeline.add_tf,
        builders.TWIST: pipeline.add_motion,
        builders.IMU: pipeline.add_motion,
    }
    with open_recording(path) as recording:
        for record in recording.read_records():
            if record.topic.type != excluded_type:
                handlers[record.topic.type](record.get_message())
    frames = pipeline.pop_ready_frames(final=True)
    assert not get_recorder(pipeline).faults and not get_recorder(pipeline).drops
    return frames


@pytest.mark.parametrize(("source", "index"), [(DRIVE, 5), (KITTI2BAG, 0)])
def test_kitti_projection_without_deskew_matches_calibration_files(shared_data, source, index):
    frame = read_frames(shared_data / source, deskew=False)[index].decode()
    calibration = read_kitti_calibration(shared_data / DAY)
    (scan,) = frame.scans
    expected = rigid.transform_points(calibration.camera_from_lidar, scan.points)
    is_visible = frame.camera.is_in_view(expected)
    actual_pixels = (
        rigid.transform_points(scan.camera_from_lidar, scan.points[is_visible]) @ frame.camera.matrix.T
    )
    expected_pixels = expected[is_visible] @ calibration.create_camera(1242, 375).matrix.T
    assert frame.camera.lens is None and frame.static_transform is None
    assert (
        np.abs(
            actual_pixels[:, :2] / actual_pixels[:, 2:] - expected_pixels[:, :2] / expected_pixels[:, 2:]
        ).max()
        < 0.01
    )


@pytest.mark.parametrize("excluded_type", ["", builders.TWIST], ids=["twist", "TF"])
@pytest.mark.parametrize(
    ("source", "first_number", "frame_numbers", "min_fraction"),
    [(DRIVE, 0, (5, 7, 9), 0.8), (KITTI2BAG, 5, (7,), 0.7)],
)
def test_deskewed_kitti_reproduces_the_official_sparse_maps(
    shared_data, source, first_number, frame_numbers, min_fraction, excluded_type
):
    frames = read_frames(shared_data / source, excluded_type)
    for number in frame_numbers:
        reference = (
            cv2.imread(str(shared_data / REFERENCE_DIRECTORY / f"{number:010d}.png"), cv2.IMREAD_UNCHANGED)
            / 256
        )
        sparse, _ = project_frame(frames[number - first_number].decode())
        assert (np.abs(sparse - reference) < 0.05)[reference > 0].mean() >= min_fraction


@pytest.mark.parametrize("name", RIGS)
def test_real_rig_projection_matches_opencv(shared_data, name):
    directory = shared_data / "rigs" / name
    rig = read_yaml(directory / "calib.yaml")
    k, camera_from_lidar = np.array(rig["K"]), np.array(rig["T_cam_lidar"])
    points = np.fromfile(directory / "points.bin", "<f4").reshape(rig["points"]["count"], -1)[:, :3]
    size = rig["image_width"], rig["image_height"]
    pipeline = make_pipeline()
    pipeline.add_camera_info(
        make_camera_info(0, k, size, d=rig["D"], distortion_model=rig["distortion_model"])
    )
    pipeline.add_tf(make_static_transforms(camera_from_lidar=camera_from_lidar), static=True)
    image = builders.build_image(to_stamp_ns(0), "camera", cv2.imread(str(directory / rig["image"])))
    frame = process_pair(pipeline, 0, image, make_cloud(0, points=points))[0].decode()
    sparse, visible = project_frame(frame)

    # Each sparse pixel must hold its nearest return. A point aliased by the lens model would not.
    in_camera = rigid.transform_points(camera_from_lidar, points[is_return(points)])
    in_camera = in_camera[frame.camera.is_in_view(in_camera)]
    pixels = cv2.projectPoints(in_camera, np.zeros(3), np.zeros(3), k, None)[0][:, 0]
    u, v = np.rint(pixels).astype(int).T
    expected = np.full(sparse.shape, np.inf)
    np.minimum.at(expected, (v, u), in_camera[:, 2])
    assert np.count_nonzero(sparse) > 3000
    assert np.count_nonzero(np.abs(np.where(np.isinf(expected), 0, expected) - sparse) > 1e-3) < 0.004 * len(
        u
    )
    assert np.count_nonzero(visible) > 0.92 * np.count_nonzero(sparse)


@pytest.mark.parametrize(
    ("name", "return_count", "first_s", "last_s"),
    [
        ("luminar_pointcloud.bag", 35707, -0.0878, 0),
        ("ouster_os1_ros1profile.mcap", 45716, 0, 0.0999),
        ("pointcloud2_cdr.bin", 59422, 0, 0.0498),
    ],
)
def test_real_driver_clouds_have_expected_returns_and_times(shared_data, name, return_count, first_s, last_s):
    path = shared_data / "bags" / name
    if path.suffix == ".bin":
        decoded = Cloud(builders.TYPESTORE.deserialize_cdr(path.read_bytes(), builders.CLOUD))
    else:
        decoded = Cloud(read_messages(path, builders.CLOUD)[0])
    times = decoded.get_times_s(decoded.stamp_ns)
    assert is_return(decoded.get_points()).sum() == return_count
    assert (times.min(), times.max()) == pytest.approx((first_s, last_s), abs=1e-4)


def test_real_compressed_image_matches_opencv_decoding(shared_data):
    (message,) = read_messages(shared_data / "bags/raspicam_compressed_info.bag", builders.COMPRESSED_IMAGE)
    np.testing.assert_array_equal(
        CameraImage(message).decode_rgb()[..., ::-1], cv2.imdecode(message.data, cv2.IMREAD_COLOR)
    )
