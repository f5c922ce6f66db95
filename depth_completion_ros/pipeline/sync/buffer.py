"""The recent images of one camera, and the sweeps that wait for a match with one of them."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from depth_completion_ros.messages.image import CameraImage
from depth_completion_ros.pipeline import timeouts
from depth_completion_ros.pipeline.sync.clocks import StampHistory, TimeEpochTracker
from depth_completion_ros.pipeline.sync.sweeps import Sweep
from depth_completion_ros.settings import Settings

_MAX_BYTES = 512 << 20  # for images and for clouds, separately
_MAX_MESSAGES = 256


@dataclass(eq=False)
class BufferedImage:
    image: CameraImage
    time_epoch: int
    received_ns: int | None
    used_topics: set[str] = field(default_factory=set)
    """The cloud topics with which this image has formed a frame."""
    must_flush: bool = False
    """Set at a backward time jump, which is about to clear the poses of this epoch."""


@dataclass(eq=False)
class BufferedSweep:
    sweep: Sweep
    topic: str
    time_epoch: int
    received_ns: int | None
    nearest_image: BufferedImage | None = None
    """The nearest available image so far, at any time difference."""
    must_flush: bool = False
    """As in `BufferedImage`."""


class SyncBuffer:
    """Holds images in arrival order and sweeps in stamp order. Time differences are on the LiDAR's clock."""

    def __init__(self, settings: Settings, cloud_topics: Sequence[str]) -> None:
        self.settings = settings
        self.camera = StampHistory()
        self.lidars = {topic: StampHistory() for topic in cloud_topics}
        self.images: deque[BufferedImage] = deque()
        self.sweeps: list[BufferedSweep] = []
        self._epochs = TimeEpochTracker()
        self._last_frames: dict[str, tuple[int, int]] = {}
        """By cloud topic, the time epoch and the image stamp of its latest frame."""

    def configure(self, settings: Settings) -> None:
        """Apply `settings`, whose `clock_offset` may select other images for the waiting sweeps."""
        self.settings = settings
        for entry in self.sweeps:
            entry.nearest_image = self._find_nearest_image(entry)

    def add_image(self, image: CameraImage, received_ns: int | None) -> int:
        """Buffer `image`. Returns the size of the backward time jump that it starts in ns, or 0."""
        jump_ns = self._epochs.add_stamp(self.camera, image.stamp_ns, received_ns)
        added = BufferedImage(image, self.camera.time_epoch, received_ns)
        for entry in self.sweeps:
            is_nearer = self.get_gap_ns(entry, added) <= self.get_gap_ns(entry, entry.nearest_image)
            if is_nearer and self.is_available(added, entry.topic):
                entry.nearest_image = added
        self.images.append(added)
        byte_count = sum(buffered.image.nbytes for buffered in self.images)
        while len(self.images) > 1 and (
            byte_count > _MAX_BYTES or len(self.images) > _MAX_MESSAGES or self._is_expired(self.images[0])
        ):
            byte_count -= self.images.popleft().image.nbytes
        return jump_ns

    def add_sweep(self, sweep: Sweep, topic: str, received_ns: int | None) -> int:
        """Buffer `sweep`. Returns the size of the backward time jump that it starts in ns, or 0."""
        jump_ns = self._epochs.add_stamp(self.lidars[topic], sweep.stamp_ns, received_ns)
        entry = BufferedSweep(sweep, topic, self.lidars[topic].time_epoch, received_ns)
        entry.nearest_image = self._find_nearest_image(entry)
        self.sweeps.append(entry)
        self.sweeps.sort(key=lambda other: (other.time_epoch, other.sweep.stamp_ns))
        return jump_ns

    def mark_image_used(self, image: BufferedImage, topics: Collection[str]) -> None:
        """Record that `image` has formed a frame with `topics`, whose other sweeps now need a later image."""
        image.used_topics.update(topics)
        self._last_frames |= dict.fromkeys(topics, (image.time_epoch, image.image.stamp_ns))
        for entry in self.sweeps:
            if entry.nearest_image and not self.is_available(entry.nearest_image, entry.topic):
                entry.nearest_image = self._find_nearest_image(entry)

    def is_available(self, image: BufferedImage, topic: str) -> bool:
        """Whether `topic` may use `image`: at most once, and only if output stamps do not decrease."""
        is_in_order = (image.time_epoch, image.image.stamp_ns) >= self._last_frames.get(topic, (0, 0))
        return is_in_order and topic not in image.used_topics

    def is_surplus(self, entry: BufferedSweep) -> bool:
        """Whether `entry` is within max_time_difference of its topic's latest frame, which used another."""
        time_epoch, stamp_ns = self._last_frames.get(entry.topic, (-1, 0))
        gap_ns = abs(self.settings.get_exposure_ns(stamp_ns) - entry.sweep.stamp_ns)
        return time_epoch == entry.time_epoch and gap_ns <= self.settings.max_time_difference * 1e9

    def get_exposure_ns(self, image: BufferedImage) -> int:
        return self.settings.get_exposure_ns(image.image.stamp_ns)

    def get_gap_ns(self, entry: BufferedSweep, image: BufferedImage | None) -> float:
        """Return the absolute time difference, which is infinite without an image of the same epoch."""
        if image is None or image.time_epoch != entry.time_epoch:
            return math.inf
        return abs(self.get_exposure_ns(image) - entry.sweep.stamp_ns)

    def get_age_ns(self, entry: BufferedSweep, now_ns: int | None) -> int:
        """Return how long `entry` has waited: the greater of the arrival time and the stamp time elapsed."""
        lidar = self.lidars[entry.topic]
        if lidar.time_epoch > entry.time_epoch + 1:
            return timeouts.MAX_BUFFER_AGE_NS + 1
        start_ns = entry.sweep.stamp_ns if lidar.time_epoch == entry.time_epoch else lidar.stamps_ns[0]
        return max(lidar.newest_ns - start_ns, timeouts.get_elapsed_ns(entry.received_ns, now_ns))

    def is_overdue(self, entry: BufferedSweep, now_ns: int | None) -> bool:
        """Whether `entry` exceeds MAX_BUFFER_AGE_NS, or is the oldest sweep of a full buffer."""
        if entry is self.sweeps[0]:
            byte_count = sum(other.sweep.newest_cloud.nbytes for other in self.sweeps)
            if len(self.sweeps) > (len(self.lidars) if byte_count > _MAX_BYTES else _MAX_MESSAGES):
                return True
        return self.get_age_ns(entry, now_ns) > timeouts.MAX_BUFFER_AGE_NS

    def _find_nearest_image(self, entry: BufferedSweep) -> BufferedImage | None:
        available = (image for image in reversed(self.images) if self.is_available(image, entry.topic))
        return min(available, key=lambda image: self.get_gap_ns(entry, image), default=None)

    def _is_expired(self, image: BufferedImage) -> bool:
        """Whether no future sweep can match `image`."""
        epoch_lag = self.camera.time_epoch - image.time_epoch
        expiry = image.time_epoch, self.get_exposure_ns(image) + timeouts.MAX_NEIGHBOR_GAP_NS
        return (
            epoch_lag > 1
            or (epoch_lag == 0 and self.camera.newest_ns - image.image.stamp_ns > timeouts.MAX_BUFFER_AGE_NS)
            or not any(self.is_available(image, topic) for topic in self.lidars)
            or all((lidar.time_epoch, lidar.newest_ns) > expiry for lidar in self.lidars.values())
        )
