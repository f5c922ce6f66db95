"""The timeouts and time tolerances of synchronization, in ns."""

MATCH_NS = 250_000_000
"""Live, the maximum wait for a nearer image or another LiDAR. In a recording, the minimum age of a match."""
SWEEP_NS = 1_000_000_000
"""The maximum wait for another LiDAR in a recording, and for any sweep with `frame_rate: camera`."""
MAX_BUFFER_AGE_NS = 2_000_000_000
"""The maximum wait of an image for a late cloud, and of a cloud for a late image."""
LIVE_STARTUP_NS = 1_000_000_000
"""The maximum wait for the first CameraInfo, a newly missing transform, or a starting motion source."""
RECORDING_STARTUP_NS = 2_000_000_000
"""The same in a recording, where it also limits the wait for the next sample of a slow TF link."""
LATENCY_NS = 50_000_000
"""The maximum wait for a message that normally arrives with the match, or an input that has timed out."""
TIME_EPOCH_NS = 1_000_000_000
"""A sensor that has not jumped back this long after another one joins the new time epoch regardless."""
REORDER_TOLERANCE_NS = 500_000_000
"""A stamp at most this far behind the newest is out of order. One further behind is a time jump."""
MIN_FLUSH_JUMP_NS = 1_000_000_000
"""A shorter backward time jump keeps the pose history, so it does not end the waits."""
MAX_NEIGHBOR_GAP_NS = 500_000_000
"""A sensor counts as running at a stamp if it has a message within this interval."""


def get_elapsed_ns(start_ns: int | None, end_ns: int | None) -> int:
    """Return `end_ns - start_ns`, or 0 if either is unknown."""
    return 0 if start_ns is None or end_ns is None else end_ns - start_ns
