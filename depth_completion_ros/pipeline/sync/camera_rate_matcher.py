"""`frame_rate: camera`: matching of each image with the nearest received sweep, which may be reused."""

from collections import deque
from collections.abc import Collection, Iterator

from depth_completion_ros.messages.image import CameraImage
from depth_completion_ros.pipeline import timeouts
from depth_completion_ros.pipeline.sync.buffer import BufferedImage, BufferedSweep, SyncBuffer
from depth_completion_ros.pipeline.sync.matcher import Discard, Match, Matcher
from depth_completion_ros.utils.faults import Fault

_MAX_QUEUED_IMAGES = 64


class CameraRateMatcher(Matcher):
    """A `Matcher` with one match for each image."""

    def __init__(self, buffer: SyncBuffer, live: bool) -> None:
        super().__init__(buffer, live)
        self._image_queue: deque[BufferedImage] = deque()
        self._out_of_order_count = 0
        self._last_used_sweeps: dict[str, BufferedSweep] = {}

    @property
    def is_waiting(self) -> bool:
        return super().is_waiting or bool(self._image_queue)

    def add_image(self, image: CameraImage, received_ns: int | None) -> int:
        camera = self.buffer.camera
        is_in_order = image.stamp_ns > camera.newest_ns or camera.is_backward_jump(image.stamp_ns)
        jump_ns = super().add_image(image, received_ns)
        if is_in_order:
            self._image_queue.append(self.buffer.images[-1])
        else:  # output stamps must increase
            self._out_of_order_count += 1
        return jump_ns

    def flush_before_time_jump(self, start_ns: int) -> None:
        is_old = False
        for image in reversed(self._image_queue):
            is_old = is_old or self.buffer.get_exposure_ns(image) > start_ns + timeouts.MIN_FLUSH_JUMP_NS
            image.must_flush |= is_old

    def poll_matches(self, now_ns: int | None, final: bool) -> Iterator[Match | Discard]:
        if self._out_of_order_count:
            yield Discard("out_of_order", image_count=self._out_of_order_count)
            self._out_of_order_count = 0
        camera = self.buffer.camera
        group: list[BufferedSweep] = []
        while self._image_queue:
            image = self._image_queue[0]
            is_current = image.time_epoch == camera.time_epoch
            stamp_age_ns = camera.newest_ns - image.image.stamp_ns if is_current else 0
            age_ns = max(stamp_age_ns, timeouts.get_elapsed_ns(image.received_ns, now_ns))
            if final or image.must_flush or len(self._image_queue) > _MAX_QUEUED_IMAGES:
                age_ns = timeouts.MAX_BUFFER_AGE_NS
            candidates = [*self._last_used_sweeps.values(), *self.buffer.sweeps]
            group = self._select_nearest_sweeps(candidates, image, self.buffer.settings.max_sweep_age)
            if group and (self._live or age_ns > timeouts.MATCH_NS):
                self._sweep_age_fault = None
                yield self._build_match(image, group, age_ns)
            elif age_ns > timeouts.SWEEP_NS:
                yield self._discard_oldest_image()
            else:
                break
        for entry in list(self.buffer.sweeps):
            if self._monitors[entry.topic].has_clock_error:
                yield self._discard_sweeps([entry], "clock_offset")
            elif self.buffer.is_overdue(entry, now_ns) and entry not in group:  # a queued image needs `group`
                yield self._discard_unmatched_sweep(entry)
        if final:
            yield from self._discard_remaining_sweeps()

    def release_match(self, used_topics: Collection[str]) -> list[Discard]:
        self._image_queue.popleft()
        self._last_used_sweeps |= {entry.topic: entry for entry in self._current[1]}
        return super().release_match(used_topics)

    def _discard_oldest_image(self) -> Discard:
        exposure_ns = self.buffer.get_exposure_ns(self._image_queue.popleft())
        # A LiDAR that has not started or has stopped is a different fault, which the node reports.
        if any(lidar.first_ns < exposure_ns < lidar.newest_ns for lidar in self.buffer.lidars.values()):
            cause = f"Some images have no sweep within {self.buffer.settings.max_sweep_age:g} s"
            self._sweep_age_fault = Fault("no_sweep", cause, "check the LiDAR, or raise max_sweep_age.")
        return Discard("no_sweep", image_count=1)
