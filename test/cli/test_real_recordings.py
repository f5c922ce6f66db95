"""`run` and `convert` on real KITTI data, real drivers' bags, and real rigs and calibrations."""

import shutil
import subprocess

import cv2
import numpy as np
import pytest
from scipy.spatial import KDTree

from depth_completion_ros.geometry import rigid
from depth_completion_ros.io.depth_png import read_depth_png
from depth_completion_ros.io.image_files import read_rgb
from depth_completion_ros.io.yaml_files import read_yaml
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.recordings.writer import BagWriter

DATE_DIRECTORY = "kitti_raw/2011_09_26"
DRIVE = "2011_09_26_drive_0001_sync"
KITTI2BAG = "bags/kitti2bag_0001_frames_5_to_7.bag"
OPTIONS = ("--model", "classical", "--save-sparse", "--no-previews")
STAMP_NS = 1_700_000_000 * 10**9


def read_sparse_maps(directory):
    return [read_depth_png(path) for path in sorted(directory.glob("sparse/*.png"))]


def project_kitti_scan(date_directory, number):
    """Return (N, 3) u, v and depth in meters of scan `number`, computed directly from KITTI's files."""
    lines = (date_directory / "calib_cam_to_cam.txt").read_text() + (
        date_directory / "calib_velo_to_cam.txt"
    ).read_text()
    rows = {line.split(":")[0]: line.split()[1:] for line in lines.splitlines()}
    p, r0, r, t = (
        np.array(rows[name], float).reshape(3, -1) for name in ("P_rect_02", "R_rect_00", "R", "T")
    )
    points = np.fromfile(date_directory / DRIVE / f"velodyne_points/data/{number:010d}.bin", "<f4").reshape(
        -1, 4
    )[:, :3]
    u, v, depth_m = p[:, :3] @ r0 @ (r @ points.T + t) + p[:, 3:]
    return np.column_stack([u / depth_m, v / depth_m, depth_m])[depth_m > 0]


def assert_within_one_pixel(sparse_m, expected):
    """Assert that each point is within 1 px and 2 cm of a row of `expected` (u, v, depth), at 90% recall."""
    v, u = np.nonzero(sparse_m)
    scale = [1, 1, 50]
    distance, _ = KDTree(expected * scale).query(np.column_stack([u, v, sparse_m[v, u]]) * scale, p=np.inf)
    assert distance.max() <= 1
    in_image = ((expected[:, :2] > 0) & (expected[:, :2] < sparse_m.shape[::-1])).all(axis=1)
    assert len(u) > 0.9 * len(np.unique(expected[in_image, :2].round(), axis=0))


def compute_official_match_fraction(shared_data, sparse_m, number):
    directory = shared_data / "kitti_depth/train" / DRIVE / "proj_depth/velodyne_raw/image_02"
    official_m = read_depth_png(directory / f"{number:010d}.png")
    return np.mean(np.abs(sparse_m - official_m)[official_m > 0] < 0.05)


@pytest.mark.parametrize("source", ["kitti2bag", "kitti2mcap", "convert"])
def test_run_on_kitti_bag_matches_reference_projection(cli, shared_data, tmp_path, source):
    bag = tmp_path / "drive"
    first_number, frame_count = 0, 11
    if source == "kitti2bag":
        bag = shared_data / KITTI2BAG
        first_number, frame_count = 5, 3
    elif source == "convert":
        cli("convert", shared_data / DATE_DIRECTORY / DRIVE, bag)
    elif tool := shutil.which("kitti2mcap"):
        drive = ["--date", "2011_09_26", "--drive", "0001", "--kitti-dir", shared_data / "kitti_raw"]
        subprocess.run([tool, *drive, "--output", bag := tmp_path / "drive.mcap"], check=True)
    else:
        pytest.skip("needs kitti2mcap from PyPI on the PATH")
    cli("run", bag, "--out", tmp_path / "out", "--no-deskew", *OPTIONS)
    maps = read_sparse_maps(tmp_path / "out")
    assert len(maps) == len(list(tmp_path.glob("out/depth/*.png"))) == frame_count
    for index in (0, frame_count - 1):
        assert_within_one_pixel(
            maps[index], project_kitti_scan(shared_data / DATE_DIRECTORY, first_number + index)
        )


def test_run_with_deskew_matches_official_kitti_sparse_maps(cli, shared_data, tmp_path):
    cli("run", shared_data / "kitti_raw", "--out", tmp_path / "raw", *OPTIONS)
    for number in (5, 7, 9):
        assert (
            compute_official_match_fraction(shared_data, read_sparse_maps(tmp_path / "raw")[number], number)
            >= 0.8
        )
    cli("run", shared_data / KITTI2BAG, "--out", tmp_path / "bag", *OPTIONS)
    assert compute_official_match_fraction(shared_data, read_sparse_maps(tmp_path / "bag")[2], 7) >= 0.7


def test_convert_preserves_all_drive_messages(cli, shared_data, tmp_path):
    cli("convert", shared_data / "kitti_raw", "--out", tmp_path / "bag", "--storage", "mcap")
    contents = []
    for source in (shared_data / "kitti_raw", tmp_path / "bag"):
        with open_recording(source) as recording:
            contents.append(
                {
                    (record.topic, record.time_ns, hash(record.get_cdr()))
                    for record in recording.read_records()
                }
            )
    assert contents[0] == contents[1] and len(contents[0]) == 56
    assert "exists already" in cli("convert", shared_data / "kitti_raw", tmp_path / "bag", code=1).error
    assert (
        "image_03" in cli("convert", shared_data / "kitti_raw", tmp_path / "b", "--camera", 3, code=1).error
    )


def test_run_with_missing_and_corrupt_files_keeps_frame_numbers(cli, shared_data, tmp_path):
    drive = (
        shutil.copytree(shared_data / DATE_DIRECTORY, tmp_path / "day", copy_function=shutil.copyfile) / DRIVE
    )
    for directory in (drive.parent, *(path for path in drive.parent.rglob("*") if path.is_dir())):
        directory.chmod(0o755)
    timestamps_path = drive / "velodyne_points/timestamps.txt"
    lines = timestamps_path.read_text().splitlines()
    for number in range(2, 8):
        (drive / f"velodyne_points/data/{number:010d}.bin").unlink()
        lines[number] = ""
    timestamps_path.write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    (drive / "image_02/data/0000000009.png").write_bytes(b"\x89PNG")
    result = cli("run", drive, "--out", tmp_path / "out", *OPTIONS)
    assert [int(path.stem) for path in sorted(tmp_path.glob("out/depth/*"))] == [0, 1, 8, 10]
    assert "0000000009.png" in result.err and "1 corrupt" in result.out

    (drive.parent / "calib_cam_to_cam.txt").unlink()
    assert "calib_cam_to_cam.txt" in cli("run", drive, "--out", tmp_path / "other", code=1).error


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("luminar_pointcloud.bag", "no camera image topic"),
        ("ouster_os1_ros1profile.mcap", "no camera image topic"),
        ("raspicam_compressed_info.bag", "no LiDAR topic"),
        ("grandtour_tf_static.bag", "and no LiDAR topic"),
    ],
)
def test_run_on_single_sensor_bag_fails_with_one_line(cli, shared_data, tmp_path, name, expected_text):
    result = cli("run", shared_data / "bags" / name, "--out", tmp_path / "out", code=1)
    assert expected_text in result.err and result.err.count("\n") == 1


def write_rig_bag(path, image, points, camera_from_lidar, **info):
    with BagWriter(path) as bag:
        height, width = image.shape[:2]
        x, y, z = points.T
        bag.write(
            "/tf_static",
            STAMP_NS,
            builders.build_transforms(STAMP_NS, [("camera", "lidar", camera_from_lidar)]),
        )
        bag.write(
            "/camera/camera_info",
            STAMP_NS,
            builders.build_camera_info(STAMP_NS, "camera", width, height, **info),
        )
        bag.write("/camera/image_raw", STAMP_NS, builders.build_image(STAMP_NS, "camera", image))
        bag.write("/points", STAMP_NS, builders.build_cloud(STAMP_NS, "lidar", x=x, y=y, z=z))


def unproject_output(out):
    """Return a run's (N, 3) points in the LiDAR frame, and the (N,) pixel size in meters at each point."""
    with open_recording(out / "bag") as bag:
        (info,) = (
            record.get_message() for record in bag.read_records(["/depth_completion/depth/camera_info"])
        )
        links = [
            link for record in bag.read_records(["/tf_static"]) for link in record.get_message().transforms
        ]
    camera_from_frame = {"camera": np.eye(4)}
    for link in links:
        t, q = link.transform.translation, link.transform.rotation
        assert link.header.frame_id == "camera"
        camera_from_frame[link.child_frame_id] = rigid.from_pose([t.x, t.y, t.z, q.x, q.y, q.z, q.w])
    (sparse_m,) = read_sparse_maps(out)
    v, u = np.nonzero(sparse_m)
    p = info.p.reshape(3, 4)
    points = np.linalg.solve(p[:, :3], np.stack([u, v, np.ones_like(u)]) * sparse_m[v, u] - p[:, 3:]).T
    lidar_from_output = rigid.invert(camera_from_frame["lidar"]) @ camera_from_frame[info.header.frame_id]
    return rigid.transform_points(lidar_from_output, points), sparse_m[v, u] / min(p[0, 0], p[1, 1])


def assert_depth_matches_points(out, points):
    actual_points, pixel_m = unproject_output(out)
    distance_m, _ = KDTree(points[np.isfinite(points).all(axis=1)]).query(actual_points)
    assert len(actual_points) > 500
    assert (distance_m < 0.75 * pixel_m + 0.004).all()


@pytest.mark.parametrize(
    "name",
    ["acfr_vlp16_fisheye", "ddad_luminar", "nuscenes_hdl32", "opencalib_64", "rellis_os1_64", "rellis_vlp32"],
)
def test_run_on_real_rig_unprojects_to_input_points(cli, shared_data, tmp_path, name):
    directory = shared_data / "rigs" / name
    rig = read_yaml(directory / "calib.yaml")
    points = np.fromfile(directory / "points.bin", "<f4").reshape(-1, len(rig["points"]["fields"]))[:, :3]
    info = {"k": rig["K"], "d": rig["D"], "distortion_model": rig["distortion_model"]}
    write_rig_bag(
        tmp_path / "rig", read_rgb(directory / rig["image"]), points, np.array(rig["T_cam_lidar"]), **info
    )
    cli("run", tmp_path / "rig", "--out", tmp_path / "out", "--bag", "--output-scale", 0.5, *OPTIONS)
    assert_depth_matches_points(tmp_path / "out", points)


@pytest.mark.parametrize(
    "name",
    [
        "euroc_right_plumb_bob",
        "usb_cam_plumb_bob",
        "grandtour_alphasense_cam1_equidistant",
        "grandtour_zed2i_left_radtan",
        "tier4_cam1_rational",
    ],
)
def test_run_with_calibration_file_unprojects_to_input_points(cli, shared_data, street, tmp_path, name):
    path = shared_data / "camera_info" / f"{name}.yaml"
    calibration = read_yaml(path)
    frame = street.frames[0]
    image = cv2.resize(frame.image, (calibration["image_width"], calibration["image_height"]))
    write_rig_bag(tmp_path / "rig", image, frame.points, street.camera_from_lidar, k=np.zeros(9))
    scale = ("--output-scale", min(1, 800 / image.shape[1]))
    cli("run", tmp_path / "rig", "--out", tmp_path / "out", "--bag", "--calibration", path, *scale, *OPTIONS)
    assert_depth_matches_points(tmp_path / "out", frame.points)
