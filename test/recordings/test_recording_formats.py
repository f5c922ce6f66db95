"""Every storage format yields the same messages, and errors name the unreadable file."""

import tempfile

import numpy as np
import pytest
import zstandard
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import QosDurability
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages import builders
from depth_completion_ros.recordings import open_recording
from depth_completion_ros.recordings.prefetch import prefetch_items, prefetch_map
from depth_completion_ros.recordings.writer import BagWriter

START_NS = 1_700_000_000_000_000_000


@pytest.fixture(scope="module")
def entries():
    rng = np.random.default_rng(0)
    messages = [
        ("/tf_static", START_NS, builders.build_transforms(START_NS, [("lidar", "camera", np.eye(4))]))
    ]
    for index in range(4):
        stamp_ns = START_NS + index * 10**8 + 1
        x, y, z = rng.normal(size=(3, 50))
        pixels = rng.integers(0, 256, (400, 600, 3), np.uint8)
        messages += [
            (
                "/camera/camera_info",
                stamp_ns,
                builders.build_camera_info(stamp_ns, "camera", 600, 400, np.eye(3)),
            ),
            ("/camera/image_raw", stamp_ns + 1, builders.build_image(stamp_ns, "camera", pixels)),
            ("/points", stamp_ns + 2, builders.build_cloud(stamp_ns, "lidar", x=x, y=y, z=z)),
            (
                "/odom",
                stamp_ns + 3,
                builders.build_odometry(stamp_ns, "odom", "lidar", np.eye(4), (1, 0, 0), (0, 0, 2)),
            ),
        ]
    return messages


def serialize_cdr(message):
    return bytes(builders.TYPESTORE.serialize_cdr(message, message.__msgtype__))


def serialize_ros1(message):
    return bytes(builders.TYPESTORE.cdr_to_ros1(serialize_cdr(message), message.__msgtype__))


def write_ros2(path, entries, storage="sqlite3"):
    with BagWriter(path, storage) as bag:
        for entry in entries:
            bag.write(*entry)
    return path


def write_ros1(directory, entries):
    store = get_typestore(Stores.ROS1_NOETIC)
    store.register(get_types_from_msg("geometry_msgs/TransformStamped[] transforms", builders.TF))
    with rosbag1.Writer(directory / "old.bag") as bag:
        types = {topic: message.__msgtype__ for topic, _, message in entries}
        connections = {
            topic: bag.add_connection(topic[1:], name, typestore=store) for topic, name in types.items()
        }
        for topic, time_ns, message in entries:
            bag.write(connections[topic], time_ns, serialize_ros1(message))
    return directory / "old.bag"


def write_ros1_mcap(directory, entries):
    with (directory / "old.mcap").open("wb") as stream:
        writer = McapWriter(stream)
        writer.start("ros1")
        channels = {}
        for topic, time_ns, message in entries:
            if topic not in channels:
                schema = writer.register_schema(message.__msgtype__.replace("/msg", ""), "ros1msg", b"")
                channels[topic] = writer.register_channel(topic, "ros1", schema)
            writer.add_message(channels[topic], time_ns, serialize_ros1(message), time_ns)
        writer.finish()
    return directory / "old.mcap"


def write_splits(directory, entries, names):
    """Distribute `entries` over storage files called `names`, without metadata.yaml, as after a crash."""
    (directory / "splits").mkdir()
    for name, indices in zip(names, np.array_split(range(len(entries)), len(names)), strict=True):
        storage, suffix = ("mcap", "mcap") if ".mcap" in name else ("sqlite3", "db3")
        bag = write_ros2(directory / f"bag{indices[0]}", [entries[index] for index in indices], storage)
        data = next(bag.glob(f"*.{suffix}")).read_bytes()
        (directory / "splits" / name).write_bytes(
            zstandard.compress(data) if name.endswith(".zstd") else data
        )
    return directory / "splits"


def read_entries(path):
    with open_recording(path) as recording:
        return [
            (record.topic.name, record.time_ns) for record in recording.read_records()
        ], recording.warnings


def write_compressed(directory, entries, mode, storage):
    bag = rosbag2.Writer(directory / "bag", version=9, storage_plugin=rosbag2.StoragePlugin[storage])
    bag.set_compression(rosbag2.CompressionMode[mode], rosbag2.CompressionFormat.ZSTD)
    with bag:
        types = {topic: message.__msgtype__ for topic, _, message in entries}
        connections = {
            t: bag.add_connection(t, name, typestore=builders.TYPESTORE) for t, name in types.items()
        }
        for topic, time_ns, message in entries:
            bag.write(connections[topic], time_ns, serialize_cdr(message))
    return directory / "bag"


FORMAT_WRITERS = {
    "zstd files": lambda directory, entries: write_compressed(directory, entries, "FILE", "SQLITE3"),
    "zstd messages": lambda directory, entries: write_compressed(directory, entries, "MESSAGE", "MCAP"),
    "zstd chunks": lambda directory, entries: write_compressed(directory, entries, "STORAGE", "MCAP"),
    "sqlite3": lambda directory, entries: write_ros2(directory / "bag", entries),
    "mcap": lambda directory, entries: write_ros2(directory / "bag", entries, "mcap"),
    "single db3": lambda directory, entries: write_ros2(directory / "bag", entries) / "bag.db3",
    "single mcap": lambda directory, entries: write_ros2(directory / "bag", entries, "mcap") / "bag.mcap",
    "metadata": lambda directory, entries: write_ros2(directory / "bag", entries) / "metadata.yaml",
    "db3 splits": lambda directory, entries: write_splits(directory, entries, ["bag_9.db3", "bag_10.db3"]),
    "mcap splits": lambda directory, entries: write_splits(directory, entries, ["bag_9.mcap", "bag_10.mcap"]),
    "ros1": write_ros1,
    "ros1 in mcap": write_ros1_mcap,
}


@pytest.mark.parametrize("format_name", FORMAT_WRITERS)
def test_recording_round_trips_in_every_format(tmp_path, entries, format_name):
    with open_recording(FORMAT_WRITERS[format_name](tmp_path, entries)) as recording:
        for _pass in range(2):
            actual = [
                (record.topic.name, record.time_ns, record.get_cdr()) for record in recording.read_records()
            ]
            assert actual == [(topic, time_ns, serialize_cdr(message)) for topic, time_ns, message in entries]
        assert (recording.start_ns, recording.end_ns) == (entries[0][1], entries[-1][1])
        assert [name for name, topic in recording.topics.items() if topic.latched] == ["/tf_static"]
        assert recording.topics["/points"].message_count == 4
        assert [record.get_message().width for record in recording.read_records(["/points"])] == [50] * 4
        assert list(recording.read_records(["/absent"])) == []


@pytest.mark.parametrize("suffix", [".mcap", ".db3", ".mcap.zstd", ".db3.zstd"])
@pytest.mark.parametrize(
    "stems",
    [
        ["0_rosbag2_2026_05_31-23_59_58", "1_rosbag2_2026_06_01-00_00_03"],
        ["9_run_2026_01_02-03_04_05", "10_run_2026_01_02-03_04_05", "11_run_2026_01_02-03_04_06"],
        ["99_7_van_2_2026_01_02-03_04_59", "100_7_van_2_2026_01_02-03_05_00"],
        ["3_v1.2_2025_12_31-10_00_00_2026_01_02-03_04_05", "4_v1.2_2025_12_31-10_00_00_2026_01_02-03_04_15"],
        ["1_run_2026_01_02-03_04_05_9", "1_run_2026_01_02-03_04_05_10"],
        ["rosbag2_2026_01_02-03_04_05_0", "rosbag2_2026_01_02-03_04_05_1"],
    ],
)
def test_splits_without_metadata_are_read_in_index_order(tmp_path, entries, stems, suffix):
    entries = entries[:1] + entries[3::4]
    directory = write_splits(tmp_path, entries, [stem + suffix for stem in stems])
    assert read_entries(directory) == ([entry[:2] for entry in entries], [])


def test_splits_of_interrupted_compression_are_read_once(tmp_path, entries, monkeypatch):
    names = ["0_run_2026_01_02-03_04_05.mcap.zstd", "1_run_2026_01_02-03_04_15.mcap"]
    directory = write_splits(tmp_path, entries, names)
    (directory / f"{names[1]}.zstd").write_bytes(b"incomplete")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    assert read_entries(directory) == ([entry[:2] for entry in entries], [])
    assert read_entries(directory / names[0])[0] == [entry[:2] for entry in entries[:9]]
    assert list((tmp_path / "temporary").iterdir()) == []


@pytest.mark.parametrize("storage", ["SQLITE3", "MCAP"])
def test_compressed_messages_are_read_without_metadata(tmp_path, entries, storage):
    directory = write_compressed(tmp_path, entries, "MESSAGE", storage)
    (directory / "metadata.yaml").unlink()
    with open_recording(directory) as recording:
        assert recording.read_first_message("/points").width == 50


def test_missing_split_gives_warning(tmp_path, entries):
    names = ["4_run_2026_01_02-03_04_05.mcap", "6_run_2026_01_02-03_04_25.mcap"]
    _, (warning,) = read_entries(write_splits(tmp_path, entries, names))
    assert "splits are missing" in warning and f"{names[0]} and {names[1]}" in warning


@pytest.mark.parametrize(
    "third_name",
    [
        "2_other_2026_01_02-03_04_25.mcap",
        "0_run_2026_01_03-08_00_00.mcap",
        "1_run_2026_01_03-08_00_00.mcap",
        "2_run_2026_01_01-08_00_00.mcap",
        "2_run_2026_01_02-03_04_25.db3",
        "run_2.mcap",
    ],
    ids=["prefix", "index restarts", "index repeats", "earlier time", "storage", "naming scheme"],
)
def test_splits_of_two_recordings_are_rejected_with_cause(tmp_path, entries, third_name):
    names = ["0_run_2026_01_02-03_04_05.mcap", "1_run_2026_01_02-03_04_15.mcap", third_name]
    with pytest.raises(InputError, match="contains 2 recordings: move the splits") as error:
        open_recording(write_splits(tmp_path, entries[3::4], names))
    assert names[0] in str(error.value) and third_name in str(error.value)


def test_truncated_mcap_yields_complete_records(tmp_path, entries):
    path = FORMAT_WRITERS["single mcap"](tmp_path, entries)
    path.write_bytes(path.read_bytes()[:-800_000])
    with open_recording(path) as recording:
        actual = [record.get_cdr() for record in recording.read_records()]
        assert "truncated" in recording.warnings[0]
    assert 5 < len(actual) < len(entries)
    assert actual == [serialize_cdr(message) for _, _, message in entries[: len(actual)]]


@pytest.mark.parametrize("format_name", ["ros1", "single db3", "single mcap", "ros1 in mcap"])
def test_corrupt_file_is_read_or_error_names_it(tmp_path, entries, format_name):
    path = FORMAT_WRITERS[format_name](tmp_path, entries[:1] + entries[3::4])
    original, rng, errors = path.read_bytes(), np.random.default_rng(1), []
    for trial in range(40):
        corrupt = bytearray(original)
        start = rng.integers(len(original))
        corrupt[start : len(original) if trial % 2 else start + 8] = rng.bytes(8)
        path.write_bytes(corrupt)
        try:
            with open_recording(path) as recording:
                for record in recording.read_records():
                    record.get_message()
        except InputError as error:
            errors.append(str(error))
    assert errors
    assert all(str(path) in text or "is corrupt" in text for text in errors)


def test_open_recording_rejects_missing_invalid_and_ambiguous_paths(tmp_path, entries):
    with pytest.raises(InputError, match="does not exist"):
        open_recording(tmp_path / "absent")
    with pytest.raises(InputError, match="contains no recording"):
        open_recording(tmp_path)
    (tmp_path / "notes.bag").write_text("hello")
    with pytest.raises(InputError, match="is not a recording"):
        open_recording(tmp_path / "notes.bag")
    write_ros1(tmp_path, entries)
    with pytest.raises(InputError, match=r"contains 2 recordings.*old\.bag"):
        open_recording(tmp_path)


def test_bag_writer_latches_static_tf_and_rejects_existing_path(tmp_path, entries):
    path = write_ros2(tmp_path / "bag", entries)
    with rosbag2.Reader(path) as reader:
        durability = {c.topic: c.ext.offered_qos_profiles[0].durability for c in reader.connections}
    assert durability["/tf_static"] is QosDurability.TRANSIENT_LOCAL
    assert durability["/points"] is QosDurability.VOLATILE
    with pytest.raises(InputError, match="exists already"):
        BagWriter(path)
    with pytest.raises(InputError, match="'#'"):
        BagWriter(tmp_path / "drive#2")


def test_bag_writer_finalizes_bag_after_interrupt(tmp_path, entries):
    with pytest.raises(KeyboardInterrupt), BagWriter(tmp_path / "bag") as bag:
        bag.write(*entries[0])
        raise KeyboardInterrupt
    with open_recording(tmp_path / "bag") as recording:
        assert len(list(recording.read_records())) == 1


def test_prefetch_items_is_bounded_and_propagates_errors():
    produced = []

    def generate_numbers():
        for index in range(100):
            produced.append(index)
            yield index
        raise InputError("the end")

    prefetched = prefetch_items(generate_numbers(), 3)
    assert next(prefetched) == 0
    prefetched.close()
    assert len(produced) <= 6
    consumed = []
    with pytest.raises(InputError, match="the end"):
        consumed.extend(prefetch_items(generate_numbers(), 3))
    assert consumed == list(range(100))


def test_prefetch_map_is_bounded_and_preserves_order():
    items = iter(range(100))
    results = prefetch_map(lambda item: 1 // (item - 5), items, 3)
    assert [next(results) for _ in range(5)] == [-1] * 5
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert next(items) == 9
    assert list(prefetch_map(str, range(50), 4)) == list(map(str, range(50)))
