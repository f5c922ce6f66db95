"""Edited or corrupt bags yield every intact message, and report the rest."""

import numpy as np
import pytest
import yaml
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from rosbags import rosbag2

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.fields import get_stamp_ns
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.recordings.writer import _build_qos


def serialize_image(index):
    message = builders.build_image(index, "camera", np.full((40, 50), 100 + index, np.uint8))
    return bytes(builders.TYPESTORE.serialize_cdr(message, builders.IMAGE))


def read_stamps(path, since_ns=0):
    stamps = []
    with open_recording(path) as recording:
        for record in recording.read_records(since_ns=since_ns):
            try:
                stamps.append(get_stamp_ns(record.get_message()))
            except InputError as error:
                stamps.append("corrupt" if "is corrupt" in str(error) else error)
        return stamps, recording.warnings


def make_topic_editor(**changes):
    return lambda bag: bag["topics_with_message_count"][0]["topic_metadata"].update(changes)


@pytest.mark.parametrize(
    ("edit", "compressed", "warning"),
    [
        (make_topic_editor(offered_qos_profiles=""), False, ""),
        (make_topic_editor(offered_qos_profiles=""), True, ""),
        (make_topic_editor(name="/renamed", type_description_hash="none"), True, ""),
        (lambda bag: bag.update(topics_with_message_count=[], message_count=0, version=99), False, ""),
        (lambda bag: bag.update(relative_file_paths=["old_name.db3"]), False, "old_name.db3"),
        (lambda bag: bag["relative_file_paths"].append("lost.db3"), False, "lost.db3"),
        (lambda bag: bag.clear(), False, "cannot be read"),
    ],
)
def test_bag_with_edited_metadata_is_read_from_storage_files(tmp_path, edit, compressed, warning):
    writer = rosbag2.Writer(tmp_path / "bag", version=8)
    if compressed:
        writer.set_compression(rosbag2.CompressionMode.MESSAGE, rosbag2.CompressionFormat.ZSTD)
    with writer:
        options = {"typestore": builders.TYPESTORE, "offered_qos_profiles": [_build_qos(True)]}
        connection = writer.add_connection("/image", builders.IMAGE, **options)
        for index in (1, 2, 3):
            writer.write(connection, index, serialize_image(index))
    metadata_path = tmp_path / "bag/metadata.yaml"
    metadata = yaml.safe_load(metadata_path.read_text())
    edit(metadata["rosbag2_bagfile_information"])
    metadata_path.write_text(yaml.safe_dump(metadata))
    stamps, warnings = read_stamps(tmp_path / "bag")
    assert stamps == [1, 2, 3] and len(warnings) == bool(warning) and warning in "".join(warnings)


@pytest.mark.parametrize("truncated", [False, True])
def test_mcap_with_checksum_error_skips_only_that_chunk(tmp_path, truncated):
    path = tmp_path / "bag.mcap"
    with path.open("wb") as file:
        writer = McapWriter(file, chunk_size=3000, compression=CompressionType.NONE)
        writer.start("ros2")
        channel = writer.register_channel(
            "/image", "cdr", writer.register_schema(builders.IMAGE, "ros2msg", b"")
        )
        for index in (1, 2, 3, 4, 6, 5, 7, 8):
            writer.add_message(channel, index, serialize_image(index), index)
        writer.finish()
    assert read_stamps(path, since_ns=4)[0] == [4, 5, 6, 7, 8]
    data = bytearray(path.read_bytes())
    data[data.find(bytes([103] * 100)) + 50] ^= 1
    path.write_bytes(data[: -20 if truncated else None])
    assert read_stamps(path)[0] == [1, 2, "corrupt", *((6, 5) if truncated else (5, 6)), 7, 8]
