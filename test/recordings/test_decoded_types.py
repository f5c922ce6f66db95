"""Livox messages, video and Velodyne packets decode to the equivalent PointCloud2 and Image messages."""

import io
import struct

import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.cloud import Cloud
from depth_completion_ros.messages.fields import get_stamp_ns
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.recordings.decoders import velodyne, video
from depth_completion_ros.recordings.decoders.livox import read_livox
from depth_completion_ros.recordings.topics import find_topics
from depth_completion_ros.recordings.writer import BagWriter
from depth_completion_ros.utils import extras

START_NS = 1_700_000_000 * 10**9
TYPES = builders.TYPESTORE.types
LIVOX_POINT_DEFINITION = (
    "uint32 offset_time\nfloat32 x\nfloat32 y\nfloat32 z\nuint8 reflectivity\nuint8 tag\nuint8 line"
)
LIVOX_DEFINITION = (
    "std_msgs/Header header\nuint64 timebase\nuint32 point_num\nuint8 lidar_id\nuint8[3] rsvd\n"
    "CustomPoint[] points"
)


@pytest.mark.parametrize("frame_id", ["", "abc", "livox_frame", "livox_frame_1"])
@pytest.mark.parametrize(("package", "ros1"), [("livox_ros_driver2", False), ("livox_ros_driver", True)])
def test_livox_message_decodes_to_same_points_and_times(tmp_path, package, ros1, frame_id):
    store, name = (
        get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE),
        f"{package}/msg/CustomMsg",
    )
    store.register(
        get_types_from_msg(LIVOX_POINT_DEFINITION, f"{package}/msg/CustomPoint")
        | get_types_from_msg(LIVOX_DEFINITION, name)
    )
    xyz = np.random.default_rng(0).uniform(1, 9, (50, 3)).astype(np.float32)
    point = store.types[f"{package}/msg/CustomPoint"]
    points = [point(index * 2_000_000, *row, 9, 0, 1) for index, row in enumerate(xyz.tolist())]
    header = store.types["std_msgs/msg/Header"](
        *([7] if ros1 else []), builders.build_header(START_NS, "").stamp, frame_id
    )
    message = store.types[name](header, START_NS, 50, 0, np.zeros(3, np.uint8), points)
    data = bytes((store.serialize_ros1 if ros1 else store.serialize_cdr)(message, name))
    path = tmp_path / "livox.bag"
    with rosbag1.Writer(path) if ros1 else rosbag2.Writer(path, version=8) as bag:
        bag.write(bag.add_connection("/livox/lidar", name, typestore=store), START_NS, data)

    with open_recording(path) as recording:
        (record,) = recording.read_records()
        cloud = Cloud(builders.TYPESTORE.deserialize_cdr(record.get_cdr(), builders.CLOUD))
    assert (cloud.stamp_ns, cloud.frame_id) == (START_NS, frame_id)
    assert np.array_equal(cloud.get_points(), xyz)
    assert np.allclose(cloud.get_times_s(START_NS), np.arange(50) * 0.002, atol=1e-6)
    with pytest.raises(InputError, match="corrupt"):
        read_livox(data[:-30], ros1)


def encode_video(encoder, options):
    """Encode 12 uniform frames of increasing red. Returns (frame number, bytes) in transmission order."""
    av = pytest.importorskip("av")
    with av.open(io.BytesIO(), "w", format="h264" if encoder == "libx264" else "hevc") as file:
        stream, packets = file.add_stream(encoder, 10, options, width=64, height=64), []
        for number in range(12):
            frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), (20 * number, 90, 30), np.uint8))
            frame.pts = number
            packets += stream.encode(frame)
        return [(packet.pts, np.frombuffer(packet, np.uint8)) for packet in packets + stream.encode()]


def write_video(path, type_name, name, packets):
    with BagWriter(path) as bag:
        for index, (number, data) in enumerate(packets):
            header = builders.build_header(START_NS + number * 10**8, "camera")
            fields = {
                video.FFMPEG_PACKET: (header, 64, 64, name, number, 0, False, data),
                video.COMPRESSED_VIDEO: (header.stamp, "camera", data, name),
                builders.COMPRESSED_IMAGE: (header, name, data),
            }
            bag.write(
                "/camera/image_raw/ffmpeg", START_NS + index * 10**8, TYPES[type_name](*fields[type_name])
            )
    return path


def read_frame_numbers(path, since_ns=0):
    """Return the numbers of the readable frames, and assert that each frame's color matches its stamp."""
    numbers = []
    with open_recording(path) as recording:
        for record in recording.read_records(since_ns=since_ns):
            try:
                image = record.get_message()
            except InputError:
                continue
            numbers.append((get_stamp_ns(image) - START_NS) // 10**8)
            assert np.allclose(builders.get_pixels(image), (20 * numbers[-1], 90, 30), atol=6)
    return numbers


@pytest.mark.parametrize(
    ("type_name", "name", "encoder", "options"),
    [
        (video.FFMPEG_PACKET, "libx264", "libx264", {"x264-params": "qp=9:bframes=2:b-adapt=0:scenecut=0"}),
        (video.FFMPEG_PACKET, "hevc;yuv420p;bgr8;bgr8", "libx265", {"x265-params": "qp=9:log-level=0"}),
        (video.COMPRESSED_VIDEO, "h265", "libx265", {"x265-params": "qp=9:bframes=0:log-level=0"}),
        (builders.COMPRESSED_IMAGE, "h264", "libx264", {"x264-params": "qp=9:bframes=0"}),
    ],
)
def test_video_frames_keep_their_stamps(tmp_path, type_name, name, encoder, options):
    assert read_frame_numbers(
        write_video(tmp_path / "bag", type_name, name, encode_video(encoder, options))
    ) == [*range(12)]


@pytest.mark.parametrize(
    ("encoder", "option"), [("libx264", "x264-params"), ("libx265", "x265-params")], ids=["h264", "h265"]
)
def test_video_resumes_at_key_frame_after_missing_packets(tmp_path, encoder, option):
    settings = "qp=9:bframes=0:keyint=4:scenecut=0:open-gop=0"
    if encoder == "libx265":
        settings += ":log-level=0"
    packets = encode_video(encoder, {option: settings})
    late_start_bag = write_video(tmp_path / "late", video.FFMPEG_PACKET, encoder, packets[2:])
    assert read_frame_numbers(late_start_bag) == [*range(4, 12)]
    assert read_frame_numbers(late_start_bag, START_NS + 5 * 10**8) == [*range(7, 12)]
    dropped_packet_bag = write_video(
        tmp_path / "lossy", video.FFMPEG_PACKET, encoder, packets[:5] + packets[6:]
    )
    assert read_frame_numbers(dropped_packet_bag) == [0, 1, 2, 3, 4, 8, 9, 10, 11]


def build_vlp16_scan(stamped_at_start):
    """Build a VelodyneScan of one 0.1 s rotation, with every return at a range of 10 m."""
    packets = []
    for index in range(75):
        azimuths = range(index * 480, (index + 1) * 480, 40)
        blocks = b"".join(struct.pack("<HH", 0xEEFF, a) + struct.pack("<HB", 5000, 9) * 32 for a in azimuths)
        data = np.frombuffer(blocks + struct.pack("<IBB", 800 * 10**6 + index * 1327, 0x37, 0x22), np.uint8)
        stamp = builders.build_header(START_NS + index * 1_327_000, "").stamp
        packets.append(TYPES["velodyne_msgs/msg/VelodynePacket"](stamp, data))
    return TYPES[velodyne.SCAN](
        builders.build_header(START_NS + 74 * 1_327_000 * (not stamped_at_start), "v"), packets
    )


@pytest.mark.parametrize("stamped_at_start", [False, True])
def test_velodyne_packets_decode_to_cloud_with_point_times(tmp_path, stamped_at_start):
    pytest.importorskip("velodyne_decoder")
    with BagWriter(tmp_path / "bag") as bag:
        bag.write("/velodyne_packets", START_NS, build_vlp16_scan(stamped_at_start))
    with open_recording(tmp_path / "bag") as recording:
        cloud = Cloud(recording.read_first_message("/velodyne_packets"))
    (x, y, z), times_s = cloud.get_points().T, cloud.get_times_s(START_NS)
    assert cloud.point_count == 75 * 384 and np.allclose(np.hypot(np.hypot(x, y), z), 10, atol=0.02)
    clockwise = np.arctan2(-y, x) % (2 * np.pi) / (2 * np.pi)
    assert np.allclose(times_s[400:-400], 0.0995 * clockwise[400:-400], atol=0.001)


def test_topic_error_names_missing_extra(tmp_path, monkeypatch):
    with BagWriter(tmp_path / "bag") as bag:
        bag.write("/velodyne_packets", START_NS, build_vlp16_scan(False))
        bag.write(
            "/image", START_NS, builders.build_compressed_image(START_NS, "c", "h264", np.zeros(9, np.uint8))
        )
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with open_recording(tmp_path / "bag") as recording, pytest.raises(InputError) as error:
        find_topics(recording)
    assert "ros[video]" in error.value.fix and "ros[velodyne]" in error.value.fix
