"""Classification of cloud topics by name and first message, to select the raw LiDAR scans."""

import re
from enum import Enum
from typing import Any

from depth_completion_ros.errors import InputError
from depth_completion_ros.recordings import decoders
from depth_completion_ros.recordings.recording import Recording
from depth_completion_ros.recordings.unsupported_types import describe_unsupported_type


class CloudKind(Enum):
    """Cloud categories, in descending order of preference."""

    SCAN = "a LiDAR's scans"
    PACKETS = "packets of a LiDAR"
    COPY = "a processed copy"
    SUBSET = "a downsampled copy or a subset of the scan"
    DEPTH_CAMERA = "a depth camera's cloud"
    NO_SCAN = "no LiDAR scan"


_NAME_PATTERNS = {
    CloudKind.NO_SCAN: r"radar|sonar|octomap|landmark"
    r"|(^|[/_])((cost|sub|local|global|grid)?map|surround)([/_]|$)",
    CloudKind.DEPTH_CAMERA: r"depth|stereo|realsense|kinect|(^|/)zed",
    CloudKind.SUBSET: r"down_?sampl|sub_?sampl|decimat|voxel|thinned|obstacle|cluster|/locali[sz]ation/"
    r"|/perception/|(^|[/_])((non?_?)?ground|corners?|surf|sharp|flat|features?|keypoints)([/_]|$)",
    CloudKind.COPY: r"registered|filtered|cropped|concat|merged|deskewed",
}
_get_rank = list(CloudKind).index
_RADAR_FIELDS = {"rcs", "doppler", "snr"}


def select_best_clouds(recording: Recording, names: list[str]) -> tuple[list[str], list[str]]:
    """Return the `names` of the best kind, and notes on skipped topics. Raises if none is usable."""
    kinds = {name: _classify_topic(recording, name) for name in names}
    best = min(kinds.values(), key=_get_rank)
    selected = [name for name in names if kinds[name] is best]
    unsupported = describe_unsupported_type(recording.other_topics, "LiDAR", recording.live)
    if best is CloudKind.NO_SCAN or (best is CloudKind.DEPTH_CAMERA and unsupported):
        summary = "; ".join(f"{name} is {kind.value}" for name, kind in kinds.items())
        fix = ". ".join([*unsupported, "To use one of those clouds anyway, name it with --points"])
        raise InputError(f"{recording.path} has no LiDAR topic that can be read ({summary})", fix)
    notes = [f"{name} is {best.value}, and there is no better cloud." for name in selected]
    notes = [] if best in (CloudKind.SCAN, CloudKind.PACKETS) else notes
    if skipped := [f"{name} ({kind.value})" for name, kind in kinds.items() if kind is not best]:
        notes.append(f"Skipped {', '.join(skipped)}. --points chooses other clouds.")
    return selected, notes + [f"Skipped: {advice}." for advice in unsupported]


def _classify_topic(recording: Recording, name: str) -> CloudKind:
    if recording.topics[name].format is decoders.VELODYNE:
        return CloudKind.PACKETS
    matches = (kind for kind, pattern in _NAME_PATTERNS.items() if re.search(pattern, name, re.I))
    name_kind = next(matches, CloudKind.SCAN)
    # On a live graph, waiting for a message on each topic would take too long.
    message = None if recording.live else recording.read_first_message(name)
    return name_kind if message is None else max(name_kind, _classify_message(message), key=_get_rank)


def _classify_message(cloud: Any) -> CloudKind:
    fields = {field.name.lower() for field in getattr(cloud, "fields", ())}
    if fields & _RADAR_FIELDS or (fields and not fields >= set("xyz")):
        return CloudKind.NO_SCAN
    if "optical" in cloud.header.frame_id:
        return CloudKind.DEPTH_CAMERA
    is_in_world_frame = re.search(r"(^|/)(map|odom|world|camera_init)$", cloud.header.frame_id)
    return CloudKind.COPY if is_in_world_frame else CloudKind.SCAN
