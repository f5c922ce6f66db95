"""Conversion of Foxglove's schemas, encoded as protobuf or JSON, to the equivalent ROS messages."""

import json
from base64 import b64decode
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from depth_completion_ros.errors import InputError
from depth_completion_ros.geometry.rigid import from_pose
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings.decoders import video
from depth_completion_ros.utils.limits import check_point_count

try:
    from google.protobuf import descriptor_pb2, message_factory

    HAS_PROTOBUF = True
except ImportError:  # optional
    HAS_PROTOBUF = False

MessageDecoder = Callable[[bytes, int], Any]
"""Converts a serialized message and its log time in ns to a ROS message."""

_TYPES = builders.TYPESTORE.types
_FIELD_DTYPES = dict(enumerate(("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "<f8", "<f2"), 1))
"""By NumericType, in which unsigned types precede signed ones, unlike in PointField."""
_IDENTITY_POSE = (0.0,) * 6 + (1.0,)


def get_ros_type(schema_name: str, encoding: str) -> str | None:
    """Return the ROS type that messages of `schema_name` in `encoding` convert to, or None."""
    is_readable = encoding == "json" or (encoding == "protobuf" and HAS_PROTOBUF)
    return _CONVERTERS[schema_name][0] if is_readable and schema_name in _CONVERTERS else None


def create_decoder(topic: str, schema_name: str, schema_data: bytes, encoding: str) -> MessageDecoder:
    """Return the decoder of a channel that `get_ros_type` accepts. It raises InputError for corrupt data."""
    parse: Callable[[bytes], Any] = partial(json.loads, object_hook=lambda fields: SimpleNamespace(**fields))
    if encoding == "protobuf":
        files = descriptor_pb2.FileDescriptorSet.FromString(schema_data).file
        parse = message_factory.GetMessages(files)[schema_name].FromString

    def decode_message(data: bytes, log_time_ns: int) -> Any:
        try:
            return _CONVERTERS[schema_name][1](parse(data), log_time_ns)
        except InputError:
            raise
        except Exception as error:  # protobuf, JSON and NumPy have their own exception types
            raise InputError(f"a message on {topic} is corrupt: {error}") from error

    return decode_message


def _get_stamp_ns(message: Any, log_time_ns: int) -> int:
    """Return `message.timestamp` in ns, or `log_time_ns` if it is unset."""
    stamp = getattr(message, "timestamp", None)
    if hasattr(stamp, "nanos"):
        return stamp.seconds * 10**9 + stamp.nanos or log_time_ns  # type: ignore[union-attr]
    return int(getattr(stamp, "sec", 0)) * 10**9 + int(getattr(stamp, "nsec", 0)) or log_time_ns


def _get_header_fields(message: Any, log_time_ns: int) -> tuple[int, str]:
    return _get_stamp_ns(message, log_time_ns), getattr(message, "frame_id", "")


def _get_data(message: Any) -> np.ndarray:
    data = message.data
    return np.frombuffer(b64decode(data) if isinstance(data, str) else data, np.uint8)


def _get_pose_values(position: Any, orientation: Any) -> tuple[float, ...]:
    """Return x y z qx qy qz qw. An unset position or orientation is the identity."""
    quaternion = tuple(float(getattr(orientation, axis, 0)) for axis in "xyzw")
    translation = (float(getattr(position, axis, 0)) for axis in "xyz")
    return *translation, *(quaternion if any(quaternion) else _IDENTITY_POSE[3:])


def _convert_cloud(message: Any, log_time_ns: int) -> Any:
    """Return a PointCloud2 in `frame_id`, with the message's `pose` applied to the points."""
    fields = [field for field in message.fields if field.type in _FIELD_DTYPES]
    layout: Any = {
        "names": [field.name for field in fields],
        "formats": [_FIELD_DTYPES[field.type] for field in fields],
        "offsets": [field.offset for field in fields],
        "itemsize": message.point_stride,
    }
    points = _get_data(message).view(np.dtype(layout))
    check_point_count(len(points))
    stored_pose = getattr(message, "pose", None)
    pose = _get_pose_values(getattr(stored_pose, "position", None), getattr(stored_pose, "orientation", None))
    if pose != _IDENTITY_POSE or "<f2" in layout["formats"]:
        # PointField has no float16, and float32 cannot resolve georeferenced coordinates.
        widened = {
            name: "<f8" for name in layout["names"] if name in ("x", "y", "z") or points.dtype[name] == "<f2"
        }
        points = points.astype([(name, widened.get(name, points.dtype[name])) for name in layout["names"]])
        frame_from_points = from_pose(pose)
        xyz = frame_from_points[:3, :3] @ [points[axis] for axis in "xyz"] + frame_from_points[:3, 3:]
        points["x"], points["y"], points["z"] = xyz
    return builders.build_cloud_from_records(*_get_header_fields(message, log_time_ns), points)


def _convert_raw_image(message: Any, log_time_ns: int) -> Any:
    header = builders.build_header(*_get_header_fields(message, log_time_ns))
    layout = message.height, message.width, message.encoding, 0, message.step
    return _TYPES[builders.IMAGE](header, *layout, _get_data(message))


def _convert_compressed_image(message: Any, log_time_ns: int) -> Any:
    stamp_ns, frame_id = _get_header_fields(message, log_time_ns)
    return builders.build_compressed_image(stamp_ns, frame_id, message.format, _get_data(message))


def _convert_video(message: Any, log_time_ns: int) -> Any:
    header = builders.build_header(*_get_header_fields(message, log_time_ns))
    return _TYPES[video.COMPRESSED_VIDEO](header.stamp, header.frame_id, _get_data(message), message.format)


def _convert_calibration(message: Any, log_time_ns: int) -> Any:
    """Return a CameraInfo. Omitted matrices become zeros, which mark them as unset."""
    k, r, p = (
        np.reshape(list(getattr(message, name, ())) or np.zeros(size), size)
        for name, size in (("K", 9), ("R", 9), ("P", 12))
    )
    d, model = list(getattr(message, "D", ())), getattr(message, "distortion_model", "")
    stamp_ns, frame_id = _get_header_fields(message, log_time_ns)
    return builders.build_camera_info(stamp_ns, frame_id, message.width, message.height, k, d, r, p, model)


def _convert_transform_list(transforms: Iterable[Any], log_time_ns: int) -> Any:
    """Return a TFMessage. As in TF, each transform is the child's pose in the parent frame."""
    converted = []
    for link in transforms:
        pose = _get_pose_values(getattr(link, "translation", None), getattr(link, "rotation", None))
        translation = _TYPES["geometry_msgs/msg/Vector3"](*pose[:3])
        rotation = _TYPES["geometry_msgs/msg/Quaternion"](*pose[3:])
        transform = _TYPES["geometry_msgs/msg/Transform"](translation, rotation)
        header = builders.build_header(_get_stamp_ns(link, log_time_ns), link.parent_frame_id)
        converted.append(_TYPES["geometry_msgs/msg/TransformStamped"](header, link.child_frame_id, transform))
    return _TYPES[builders.TF](converted)


_CONVERTERS: dict[str, tuple[str, Callable[[Any, int], Any]]] = {
    "foxglove.PointCloud": (builders.CLOUD, _convert_cloud),
    "foxglove.RawImage": (builders.IMAGE, _convert_raw_image),
    "foxglove.CompressedImage": (builders.COMPRESSED_IMAGE, _convert_compressed_image),
    "foxglove.CompressedVideo": (video.COMPRESSED_VIDEO, _convert_video),
    "foxglove.CameraCalibration": (builders.CAMERA_INFO, _convert_calibration),
    "foxglove.FrameTransform": (builders.TF, lambda message, ns: _convert_transform_list([message], ns)),
    "foxglove.FrameTransforms": (
        builders.TF,
        lambda message, ns: _convert_transform_list(message.transforms, ns),
    ),
}
"""By schema name: the ROS type, and the conversion from a parsed message and its log time in ns."""
