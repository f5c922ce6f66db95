"""ROS 1 bags, and ROS 2 bags with SQLite storage."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Connection, ConnectionExtRosbag1, QosDurability

from depth_completion_ros.errors import InputError
from depth_completion_ros.recordings.recording import Recording
from depth_completion_ros.recordings.records import Record, SerializedRecord


def check_sqlite_path(path: Path) -> None:
    """Raise InputError if `path` has characters that SQLite interprets as URI syntax."""
    if any(character in str(path) for character in "#?%"):
        raise InputError(f"a SQLite bag cannot have '#', '?' or '%' in its path: rename {path}")


def _is_latched(connection: Connection) -> bool:
    if isinstance(connection.ext, ConnectionExtRosbag1):
        return bool(connection.ext.latching)
    return any(qos.durability is QosDurability.TRANSIENT_LOCAL for qos in connection.ext.offered_qos_profiles)


class RosBag(Recording):
    """A bag that consists of the storage files `split_paths`, in time order."""

    def __init__(
        self, path: Path, split_paths: Sequence[Path], ros1: bool, warnings: Sequence[str] = ()
    ) -> None:
        super().__init__(path, warnings)
        self._ros1 = ros1
        self._splits = [self._open_split(self._decompress_file(split)) for split in split_paths]
        readers = [reader for reader, _ in self._splits if reader.message_count]
        self.start_ns = min((reader.start_time for reader in readers), default=0)
        self.end_ns = max((reader.end_time - 1 for reader in readers), default=0)

    def _open_split(self, path: Path) -> tuple[rosbag1.Reader | rosbag2.Reader, list[tuple[Connection, str]]]:
        """Return the open reader, and each supported connection with its normalized topic name."""
        if path.suffix == ".db3":
            check_sqlite_path(path)
        reader = rosbag1.Reader(path) if self._ros1 else rosbag2.Reader(path)
        self._resources.enter_context(reader)
        connections = []
        for stored in reader.connections:
            if topic := self._add_topic(stored.topic, stored.msgtype, stored.msgcount, _is_latched(stored)):
                connections.append((stored, topic.name))
        return reader, connections

    def _read_stored(self, names: set[str], since_ns: int) -> Iterator[Record]:
        for reader, supported in self._splits:
            connections = [connection for connection, name in supported if name in names]
            topics = {connection.topic: self.topics[name] for connection, name in supported}
            if connections:
                for connection, time_ns, data in reader.messages(connections, since_ns or None):
                    yield SerializedRecord(topics[connection.topic], time_ns, data, self._ros1)
