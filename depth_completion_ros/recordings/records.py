"""A recording's topics and messages."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rosbags.serde import SerdeError
from zstandard import ZstdError, decompress

from depth_completion_ros.errors import InputError
from depth_completion_ros.messages.builders import TYPESTORE

if TYPE_CHECKING:
    from depth_completion_ros.recordings.decoders import MessageFormat

_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"  # never the start of CDR, whose first byte is 0
_DECODE_ERRORS = (SerdeError, ZstdError, AssertionError, IndexError, TypeError, ValueError, struct.error)


@dataclass(frozen=True)
class Topic:
    """A recorded topic, with the QoS to replay it with."""

    name: str
    type: str
    message_count: int
    latched: bool = False
    reliable: bool = True
    stored_type: str = ""
    format: "MessageFormat | None" = None
    """The decoder from `stored_type` to `type`, if they differ."""


class Record(ABC):
    """One recorded message, decoded lazily."""

    topic: Topic
    time_ns: int  # the receive time, which may differ from the header stamp

    @abstractmethod
    def get_message(self) -> Any:
        """Return the message, with ROS 2 field names. Raises InputError if it is corrupt."""

    @abstractmethod
    def get_cdr(self) -> bytes:
        """Return the CDR-serialized message. Raises InputError if it is corrupt."""


@dataclass
class SerializedRecord(Record):
    """A serialized message from a bag, optionally zstd-compressed."""

    topic: Topic
    time_ns: int
    data: bytes
    ros1: bool = False

    def get_message(self) -> Any:
        return self._convert_data(TYPESTORE.deserialize_cdr, self._get_cdr_view())

    def get_cdr(self) -> bytes:
        return bytes(self._get_cdr_view()) if self.ros1 else self.get_payload()

    def get_payload(self) -> bytes:
        """Return `data`, decompressed if the bag has per-message compression."""
        if self.ros1 or self.data[:4] != _ZSTD_MAGIC:
            return self.data
        return self._convert_data(lambda data, _: decompress(data), memoryview(self.data))

    def _get_cdr_view(self) -> memoryview:
        view = memoryview(self.get_payload())
        return self._convert_data(TYPESTORE.ros1_to_cdr, view) if self.ros1 else view

    def _convert_data(self, converter: Callable[[memoryview, str], Any], data: memoryview) -> Any:
        try:
            return converter(data, self.topic.stored_type or self.topic.type)
        except _DECODE_ERRORS as error:
            raise InputError(f"a message on {self.topic.name} is corrupt: {error}") from error


@dataclass
class BuiltRecord(Record):
    """A message that `build` constructs on demand."""

    topic: Topic
    time_ns: int
    build: Callable[[], Any]

    def get_message(self) -> Any:
        return self.build()

    def get_cdr(self) -> bytes:
        return bytes(TYPESTORE.serialize_cdr(self.build(), self.topic.type))


@dataclass
class CorruptRecord(Record):
    """A placeholder for unreadable messages. Reading it raises InputError with `cause`."""

    topic: Topic
    time_ns: int
    cause: str

    def get_message(self) -> Any:
        raise InputError(self.cause)

    get_cdr = get_message
