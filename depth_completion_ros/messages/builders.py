"""ROS 2 message type names, and functions that build messages from arrays without rclpy."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

from depth_completion_ros.messages.fields import POINT_FIELD_DTYPES

TYPESTORE = get_typestore(Stores.ROS2_JAZZY)

IMAGE = "sensor_msgs/msg/Image"
COMPRESSED_IMAGE = "sensor_msgs/msg/CompressedImage"
CAMERA_INFO = "sensor_msgs/msg/CameraInfo"
CLOUD = "sensor_msgs/msg/PointCloud2"
TF = "tf2_msgs/msg/TFMessage"
ODOMETRY = "nav_msgs/msg/Odometry"
TWIST = "geometry_msgs/msg/TwistStamped"
TWIST_WITH_COVARIANCE = "geometry_msgs/msg/TwistWithCovarianceStamped"
IMU = "sensor_msgs/msg/Imu"
KNOWN_TYPES = (IMAGE, COMPRESSED_IMAGE, CAMERA_INFO, CLOUD, TF, ODOMETRY, TWIST, TWIST_WITH_COVARIANCE, IMU)

_ENCODINGS = {"rgb8": ("u1", (3,)), "mono8": ("u1", ()), "16UC1": ("u2", ()), "32FC1": ("f4", ())}
_POINT_FIELD_DATATYPES = {dtype: datatype for datatype, dtype in POINT_FIELD_DTYPES.items()}


def define_type(type_name: str, *fields: str) -> None:
    """Register the driver-specific `type_name`, with one .msg line per item of `fields`."""
    TYPESTORE.register(get_types_from_msg("\n".join(fields), type_name))


def _build_message(name: str, *fields: Any, **keyword_fields: Any) -> Any:
    return TYPESTORE.types[name](*fields, **keyword_fields)


def build_header(stamp_ns: int, frame_id: str) -> Any:
    stamp = _build_message("builtin_interfaces/msg/Time", *divmod(int(stamp_ns), 1_000_000_000))
    return _build_message("std_msgs/msg/Header", stamp, frame_id)


def _flatten_floats(values: ArrayLike) -> np.ndarray:
    return np.array(values, np.float64).ravel()


def _build_geometry(name: str, values: ArrayLike) -> Any:
    return _build_message(f"geometry_msgs/msg/{name}", *_flatten_floats(values).tolist())


def _build_quaternion(pose: np.ndarray) -> Any:
    return _build_geometry("Quaternion", Rotation.from_matrix(pose[:3, :3]).as_quat())


def _build_twist_body(linear: ArrayLike, angular: ArrayLike) -> Any:
    vectors = _build_geometry("Vector3", linear), _build_geometry("Vector3", angular)
    return _build_message("geometry_msgs/msg/Twist", *vectors)


def build_image(stamp_ns: int, frame_id: str, pixels: np.ndarray) -> Any:
    """Build an Image from `pixels`: (H, W, 3) uint8 RGB, or (H, W) uint8, uint16 or float32."""
    height, width = pixels.shape[:2]
    encoding = {layout: name for name, layout in _ENCODINGS.items()}[pixels.dtype.str[1:], pixels.shape[2:]]
    data = np.ascontiguousarray(pixels).reshape(-1).view(np.uint8)
    header = build_header(stamp_ns, frame_id)
    return _build_message(IMAGE, header, height, width, encoding, 0, data.size // height, data)


def build_compressed_image(stamp_ns: int, frame_id: str, format_name: str, data: np.ndarray) -> Any:
    return _build_message(COMPRESSED_IMAGE, build_header(stamp_ns, frame_id), format_name, data)


def get_pixels(message: Any) -> np.ndarray:
    """Return the pixel array of an Image made by `build_image`, without a copy."""
    dtype, channels = _ENCODINGS[message.encoding]
    return np.frombuffer(message.data, dtype).reshape(message.height, message.width, *channels)


def build_camera_info(
    stamp_ns: int,
    frame_id: str,
    width: int,
    height: int,
    k: ArrayLike,
    d: Sequence[float] | np.ndarray = (0.0,) * 5,
    r: ArrayLike | None = None,
    p: ArrayLike | None = None,
    distortion_model: str = "plumb_bob",
) -> Any:
    """Build a CameraInfo. `k` and `r` are (3, 3) and `p` is (3, 4). The defaults give an ideal pinhole."""
    return _build_message(
        CAMERA_INFO,
        header=build_header(stamp_ns, frame_id),
        height=height,
        width=width,
        distortion_model=distortion_model,
        d=_flatten_floats(d),
        k=_flatten_floats(k),
        r=_flatten_floats(np.eye(3) if r is None else r),
        p=_flatten_floats(np.c_[_flatten_floats(k).reshape(3, 3), np.zeros(3)] if p is None else p),
        binning_x=0,
        binning_y=0,
        roi=_build_message("sensor_msgs/msg/RegionOfInterest", 0, 0, 0, 0, False),
    )


def build_cloud(stamp_ns: int, frame_id: str, **columns: np.ndarray) -> Any:
    """Build an unorganized PointCloud2 with one float32 field per (N,) array in `columns`."""
    return build_cloud_from_rows(stamp_ns, frame_id, np.stack(list(columns.values()), axis=1), list(columns))


def build_cloud_from_rows(stamp_ns: int, frame_id: str, rows: np.ndarray, columns: Sequence[str]) -> Any:
    """Build an unorganized float32 PointCloud2 from (N, C) `rows` and the C field names `columns`."""
    rows = np.ascontiguousarray(rows, "<f4")
    records = rows.reshape(-1).view([(name, "<f4") for name in columns])
    return build_cloud_from_records(stamp_ns, frame_id, records, is_dense=bool(np.isfinite(rows).all()))


def build_cloud_from_records(
    stamp_ns: int, frame_id: str, records: np.ndarray, is_dense: bool = False
) -> Any:
    """Build an unorganized PointCloud2 that views (N,) contiguous little-endian structured `records`."""
    return _build_message(
        CLOUD,
        header=build_header(stamp_ns, frame_id),
        height=1,
        width=len(records),
        fields=[
            _build_message(
                "sensor_msgs/msg/PointField", name, offset, _POINT_FIELD_DATATYPES[dtype.str[1:]], 1
            )
            for name, (dtype, offset, *_) in (records.dtype.fields or {}).items()
            if dtype.str[1:] in _POINT_FIELD_DATATYPES
        ],
        is_bigendian=False,
        point_step=records.itemsize,
        row_step=records.nbytes,
        data=np.asarray(records).view(np.uint8),
        is_dense=is_dense,
    )


def build_transforms(stamp_ns: int, links: Iterable[tuple[str, str, np.ndarray]]) -> Any:
    """Build a TFMessage from `links` of (parent frame, child frame, (4, 4) parent_from_child)."""
    transforms = []
    for parent, child, pose in links:
        translation, header = _build_geometry("Vector3", pose[:3, 3]), build_header(stamp_ns, parent)
        transform = _build_message("geometry_msgs/msg/Transform", translation, _build_quaternion(pose))
        transforms.append(_build_message("geometry_msgs/msg/TransformStamped", header, child, transform))
    return _build_message(TF, transforms)


def build_twist(stamp_ns: int, frame_id: str, linear: ArrayLike, angular: ArrayLike) -> Any:
    """Build a TwistStamped from (3,) `linear` in m/s and (3,) `angular` in rad/s, in `frame_id`."""
    return _build_message(TWIST, build_header(stamp_ns, frame_id), _build_twist_body(linear, angular))


def build_imu(
    stamp_ns: int, frame_id: str, angular: ArrayLike, acceleration: ArrayLike = (0.0, 0.0, 9.81)
) -> Any:
    """Build an Imu without orientation from (3,) `angular` in rad/s and (3,) `acceleration` in m/s^2."""
    return _build_message(
        IMU,
        header=build_header(stamp_ns, frame_id),
        orientation=_build_geometry("Quaternion", (0, 0, 0, 1)),
        orientation_covariance=np.r_[-1.0, np.zeros(8)],  # -1 marks a field as not measured
        angular_velocity=_build_geometry("Vector3", angular),
        angular_velocity_covariance=np.zeros(9),
        linear_acceleration=_build_geometry("Vector3", acceleration),
        linear_acceleration_covariance=np.zeros(9),
    )


def build_odometry(
    stamp_ns: int,
    parent: str,
    child: str,
    parent_from_child: np.ndarray,
    linear: ArrayLike,
    angular: ArrayLike,
) -> Any:
    """Build an Odometry with zero covariance from a (4, 4) pose, and (3,) velocities in the `child` frame."""
    position = _build_geometry("Point", parent_from_child[:3, 3])
    pose = _build_message("geometry_msgs/msg/Pose", position, _build_quaternion(parent_from_child))
    pose = _build_message("geometry_msgs/msg/PoseWithCovariance", pose, np.zeros(36))
    twist = _build_twist_body(linear, angular)
    twist = _build_message("geometry_msgs/msg/TwistWithCovariance", twist, np.zeros(36))
    return _build_message(ODOMETRY, build_header(stamp_ns, parent), child, pose, twist)
