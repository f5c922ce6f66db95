"""Foxglove's schemas in MCAP are read as the equivalent ROS messages."""

import json
from base64 import b64encode

import numpy as np
import pytest
from mcap.writer import Writer

from depth_completion_ros.calibration.camera_info import CameraCalibration
from depth_completion_ros.errors import InputError
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.fields import POINT_FIELD_DTYPES, get_stamp_ns, get_transform_values
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.recordings.topics import find_topics

START_NS = 1_650_000_000 * 10**9
POINTS = np.array([(1, 2, 3, 200), (4, 5, 6, 7)], [("x", "<f4"), ("y", "<f4"), ("z", "<f4"), ("ring", "u1")])
PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
K = [90.0, 0, 2, 0, 91, 1, 0, 0, 1]
# The fields of each message, as name:type. A type that ends in * is repeated.
PROTOBUF_MESSAGES = {
    "Timestamp": "seconds:int64 nanos:int32",
    "Vector3": "x:double y:double z:double",
    "Quaternion": "x:double y:double z:double w:double",
    "Pose": "position:Vector3 orientation:Quaternion",
    "Field": "name:string offset:fixed32 type:int32",
    "PointCloud": "timestamp:Timestamp frame_id:string pose:Pose point_stride:int32 fields:Field* data:bytes",
    "RawImage": "frame_id:string width:fixed32 height:fixed32 encoding:string step:fixed32 data:bytes",
    "CompressedVideo": "frame_id:string data:bytes format:string",
    "CameraCalibration": "width:fixed32 height:fixed32 distortion_model:string D:double* K:double* P:double*",
    "FrameTransform": "parent_frame_id:string child_frame_id:string translation:Vector3 rotation:Quaternion",
    "FrameTransforms": "transforms:FrameTransform*",
}


def serialize_protobuf(schema_name, fields):
    """Return the descriptor set and the serialized message."""
    pytest.importorskip("google.protobuf")
    from google.protobuf import descriptor_pb2, json_format, message_factory

    files = descriptor_pb2.FileDescriptorSet()
    file = files.file.add(name="foxglove.proto", package="foxglove", syntax="proto3")
    for name, declarations in PROTOBUF_MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, declaration in enumerate(declarations.split(), 1):
            field_name, kind = declaration.rstrip("*").split(":")
            label = "LABEL_REPEATED" if declaration.endswith("*") else "LABEL_OPTIONAL"
            is_message = kind in PROTOBUF_MESSAGES
            type_name = "TYPE_MESSAGE" if is_message else f"TYPE_{kind.upper()}"
            field = message.field.add(name=field_name, number=number, label=label, type=type_name)
            if is_message:
                field.type_name = f".foxglove.{kind}"
    if stamp := fields.get("timestamp"):
        fields = fields | {"timestamp": {"seconds": stamp["sec"], "nanos": stamp["nsec"]}}
    message = json_format.ParseDict(fields, message_factory.GetMessages([file])[schema_name]())
    return files.SerializeToString(), message.SerializeToString()


def write_mcap(path, encoding, messages):
    """Write `messages` of (topic, schema name, fields), one each second."""
    with path.open("wb") as stream:
        writer = Writer(stream)
        writer.start()
        for index, (topic, name, fields) in enumerate(messages):
            name, schema, data = f"foxglove.{name}", b"{}", json.dumps(fields).encode()
            if encoding == "protobuf":
                schema, data = serialize_protobuf(name, fields)
            channel = writer.register_channel(topic, encoding, writer.register_schema(name, encoding, schema))
            writer.add_message(channel, START_NS + index * 10**9, data, 0)
        writer.finish()
    return path


def build_cloud(**overrides):
    fields = [{"name": axis, "offset": 4 * index, "type": 7} for index, axis in enumerate("xyz")]
    fields.append({"name": "ring", "offset": 12, "type": 1})
    cloud = {"timestamp": {"sec": 1234, "nsec": 56}, "frame_id": "roof", "point_stride": 13, "fields": fields}
    return "roof/points", "PointCloud", cloud | {"data": b64encode(POINTS.tobytes()).decode()} | overrides


def build_link(child, x):
    rotation = {"x": 0.6, "y": 0, "z": 0, "w": 0.8}
    return {"parent_frame_id": "body", "child_frame_id": child, "translation": {"x": x}, "rotation": rotation}


def get_points(cloud):
    return np.frombuffer(
        cloud.data, [(f.name, POINT_FIELD_DTYPES[f.datatype]) for f in cloud.fields]
    ).tolist()


@pytest.mark.parametrize("encoding", ["protobuf", "json"])
def test_messages_convert_to_ros_types(tmp_path, encoding):
    image = {"frame_id": "front", "width": 4, "height": 2, "encoding": "rgb8", "step": 12}
    calibration = {"width": 4, "height": 2, "distortion_model": "kannala_brandt", "D": [0.1, 0, 0, 0], "K": K}
    messages = [
        build_cloud(),
        ("/front/image", "RawImage", image | {"data": b64encode(PIXELS.tobytes()).decode()}),
        ("/front/calibration", "CameraCalibration", calibration),
        ("/mounts", "FrameTransforms", {"transforms": [build_link("front", 1.5)]}),
    ]
    with open_recording(write_mcap(tmp_path / "log.mcap", encoding, messages)) as recording:
        assert find_topics(recording).names == ["/front/image", "/front/calibration", "/roof/points", "/tf"]
        cloud, image, info, tf = (record.get_message() for record in recording.read_records())
        assert all(record.get_cdr() for record in recording.read_records())
    assert (get_points(cloud), get_stamp_ns(cloud)) == (POINTS.tolist(), 1234_000_000_056)
    assert np.array_equal(builders.get_pixels(image), PIXELS) and get_stamp_ns(image) == START_NS + 10**9
    expected = CameraCalibration(4, 2, tuple(K), (0.1, 0, 0, 0), distortion_model="kannala_brandt")
    assert CameraCalibration.from_message(info) == expected
    (link,) = tf.transforms
    assert (link.header.frame_id, link.child_frame_id) == ("body", "front")
    assert get_transform_values(link) == (1.5, 0, 0, 0.6, 0, 0, 0.8)


def test_cloud_pose_is_applied_to_points(tmp_path):
    pose = {"position": {"x": 10}, "orientation": {"z": 0.5**0.5, "w": 0.5**0.5}}
    with open_recording(write_mcap(tmp_path / "log.mcap", "protobuf", [build_cloud(pose=pose)])) as recording:
        points = get_points(recording.read_first_message("/roof/points"))
    assert np.allclose(points, [(8, 1, 3, 200), (5, 4, 6, 7)])


def test_constant_transforms_are_repeated_at_start_of_time_range(tmp_path):
    links = [build_link("front", 1.5), build_link("arm", 1), build_link("arm", 2)]
    messages = [*(("/tf", "FrameTransform", link) for link in links), build_cloud()]
    with open_recording(write_mcap(tmp_path / "log.mcap", "json", messages)) as recording:
        tf, _ = recording.read_records(since_ns=START_NS + 3 * 10**9)
        assert [link.child_frame_id for link in tf.get_message().transforms] == ["front"]


def test_video_is_decoded(tmp_path):
    av = pytest.importorskip("av")
    encoder = av.CodecContext.create("libx264", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 32, 16, "yuv420p"
    frame = av.VideoFrame.from_ndarray(np.full((16, 32, 3), 120, np.uint8), format="rgb24")
    (packet,) = *encoder.encode(frame), *encoder.encode(None)
    video = {"frame_id": "front", "format": "h264", "data": b64encode(bytes(packet)).decode()}
    path = write_mcap(tmp_path / "log.mcap", "protobuf", [("/video", "CompressedVideo", video)])
    with open_recording(path) as recording:
        assert np.allclose(builders.get_pixels(recording.read_first_message("/video")), 120, atol=3)


def test_corrupt_cloud_raises_input_error(tmp_path):
    path = write_mcap(tmp_path / "log.mcap", "json", [build_cloud(point_stride=16)])
    with open_recording(path) as recording, pytest.raises(InputError, match="roof/points is corrupt"):
        next(recording.read_records()).get_message()


@pytest.mark.parametrize(("encoding", "expected"), [("flatbuffer", "protobuf or JSON"), ("protobuf", "pip ")])
def test_unreadable_encoding_is_named(tmp_path, monkeypatch, encoding, expected):
    monkeypatch.setattr("depth_completion_ros.recordings.decoders.foxglove.HAS_PROTOBUF", False)
    path = write_mcap(tmp_path / "log.mcap", encoding, [build_cloud()])
    with open_recording(path) as recording, pytest.raises(InputError, match=f"{encoding}.*{expected}"):
        find_topics(recording)
