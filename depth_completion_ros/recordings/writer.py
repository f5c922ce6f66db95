"""Writing ROS 2 bags."""

import shutil
import sqlite3
from pathlib import Path
from typing import Any, Literal

from rosbags import interfaces
from rosbags.rosbag2 import StoragePlugin, Writer, WriterError

from depth_completion_ros.errors import InputError
from depth_completion_ros.io.paths import expand_home
from depth_completion_ros.messages.builders import TYPESTORE
from depth_completion_ros.recordings.recording import is_static_tf
from depth_completion_ros.recordings.records import BuiltRecord, Record, Topic
from depth_completion_ros.recordings.ros_bag import check_sqlite_path

Storage = Literal["sqlite3", "mcap"]

# The newest bag format whose QoS entries Humble can parse.
_BAG_VERSION: Literal[8] = 8
_STORAGE_ERRORS = (OSError, sqlite3.Error)
_INFINITE_DURATION = interfaces.QosTime(9223372036, 854775807)


def _build_qos(latched: bool) -> interfaces.Qos:
    return interfaces.Qos(
        history=interfaces.QosHistory.KEEP_LAST,
        depth=10,
        reliability=interfaces.QosReliability.RELIABLE,
        durability=interfaces.QosDurability.TRANSIENT_LOCAL if latched else interfaces.QosDurability.VOLATILE,
        deadline=_INFINITE_DURATION,
        lifespan=_INFINITE_DURATION,
        liveliness=interfaces.QosLiveliness.AUTOMATIC,
        liveliness_lease_duration=_INFINITE_DURATION,
        avoid_ros_namespace_conventions=False,
    )


class BagWriter:
    """A context manager that writes a new ROS 2 bag at `path`, and finalizes it even after an exception.

    After a storage error, such as a full disk, the bag is deleted and OSError is raised.
    Topics are reliable, and `/tf_static` is transient-local.
    """

    def __init__(self, path: Path | str, storage: Storage = "sqlite3") -> None:
        self.path = expand_home(path)
        self._exists_error = InputError(f"{self.path} exists already: remove it, or choose another name")
        self._error: OSError | None = None
        if self.path.exists():
            raise self._exists_error
        if storage == "sqlite3":
            check_sqlite_path(self.path)
        self._writer = Writer(self.path, version=_BAG_VERSION, storage_plugin=StoragePlugin[storage.upper()])
        self._connections: dict[str, interfaces.Connection] = {}

    def __enter__(self) -> "BagWriter":
        try:
            self._writer.open()
        except WriterError as error:  # another process has created the directory
            raise self._exists_error from error
        except _STORAGE_ERRORS as error:
            self._store_error(error)
            self.__exit__()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._writer.close()
        except (*_STORAGE_ERRORS, WriterError, AssertionError) as error:
            self._store_error(error)
        if self._error:
            shutil.rmtree(self.path, ignore_errors=True)
            raise self._error

    def write(self, topic: str, time_ns: int, message: Any) -> None:
        """Write a `message` from `messages.builders` on `topic`, with the receive time `time_ns`."""
        self.write_record(BuiltRecord(Topic(topic, message.__msgtype__, 0), time_ns, lambda: message))

    def write_record(self, record: Record) -> None:
        """Write `record` with its topic, durability and receive time."""
        topic, data = record.topic, record.get_cdr()
        try:
            if topic.name not in self._connections:
                qos = _build_qos(topic.latched or is_static_tf(topic.name, topic.type))
                self._connections[topic.name] = self._writer.add_connection(
                    topic.name, topic.type, typestore=TYPESTORE, offered_qos_profiles=[qos]
                )
            self._writer.write(self._connections[topic.name], int(record.time_ns), data)
        except _STORAGE_ERRORS as error:
            raise self._store_error(error) from error

    def _store_error(self, error: Exception) -> OSError:
        """Store and return the first storage error. Messages may be lost, so the bag will be deleted."""
        details = (error.errno, error.strerror) if isinstance(error, OSError) else (None, str(error))
        self._error = self._error or OSError(*details, str(self.path))
        return self._error
