"""Discovery of the camera, LiDAR and motion topics of a recording."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from depth_completion_ros.calibration.formats import apply_file_extrinsics
from depth_completion_ros.errors import InputError
from depth_completion_ros.messages import builders
from depth_completion_ros.messages.fields import get_frame_id
from depth_completion_ros.recordings.cloud_selection import select_best_clouds
from depth_completion_ros.recordings.file_recording import FileRecording
from depth_completion_ros.recordings.imu_selection import select_best_imu
from depth_completion_ros.recordings.recording import Recording
from depth_completion_ros.recordings.unsupported_types import Sensor, describe_unsupported_type
from depth_completion_ros.settings import Settings
from depth_completion_ros.utils.limits import MAX_LIDARS

_NON_CAMERA_TOPIC = re.compile(
    r"/(depth|disparity|confidence|preview|overlay)(/|$|_registered|_image|_map)|/aligned_depth"
    r"|/(range|signal|reflec|nearir|noise|intensity|ambient)_image",  # rendered by LiDAR drivers
    re.I,
)
_NON_LIDAR_FRAME = re.compile(r"^$|cam|optical|base_|body|(^|/)(map|odom|world)$", re.I)
# Commands are not measurements, and GNSS receivers publish east-north velocity with a body frame_id.
_NON_EGO_MOTION_TOPIC = re.compile(r"cmd|command|target|setpoint|desired|(?<!oxts/)(gps|gnss)|^/vel$", re.I)
_KITTI_MAIN_CAMERA = re.compile(r"/camera_color_left/|^/image_0?2/")
_TRANSPORT_SUFFIX = re.compile(r"/(compressed|ffmpeg|foxglove|h264|h265)$")


@dataclass(frozen=True)
class TopicSelection:
    """The input topics of depth completion for one camera."""

    image: str
    camera_info: str | None
    points: tuple[str, ...]
    tf: tuple[str, ...] = ()
    tf_static: tuple[str, ...] = ()
    odometry: str | None = None
    twist: str | None = None
    imu: str | None = None
    notes: tuple[str, ...] = ()
    """The skipped topics, with reasons."""

    @property
    def names(self) -> list[str]:
        """The names of all selected topics."""
        names = (self.image, self.camera_info, *self.points, *self.tf, *self.tf_static)
        return [name for name in (*names, self.odometry, self.twist, self.imu) if name]


def find_topics(
    recording: Recording,
    image: str | None = None,
    camera_info: str | None = None,
    points: Sequence[str] = (),
    odometry: str | None = None,
    twist: str | None = None,
    imu: str | None = None,
    need_camera_info: bool = True,
    all_lidars: bool = False,
) -> TopicSelection:
    """Validate the given topic names and discover the others. Raises InputError if one is ambiguous.

    With `all_lidars`, several cloud topics are selected if each comes from a separate LiDAR.
    """
    images = _list_topics(recording, builders.IMAGE, builders.COMPRESSED_IMAGE)
    clouds = _list_topics(recording, builders.CLOUD)
    if image is None:
        images = _exclude_matching(_NON_CAMERA_TOPIC, images)
    _require_sensors(recording, images, clouds)

    infos = _list_topics(recording, builders.CAMERA_INFO)
    image = _resolve_name(recording, image, images, "image")
    image = image or _find_image(recording, images, infos if need_camera_info else [])
    camera_info = _resolve_name(recording, camera_info, infos, "CameraInfo")
    if camera_info is None and need_camera_info:
        camera_info = _find_camera_info(recording, image, infos)
    lidars = [_resolve_name(recording, name, clouds, "PointCloud2") or "" for name in points]
    notes: list[str] = []
    if not lidars:
        lidars, notes = select_best_clouds(recording, clouds)
        if not (all_lidars and len(lidars) > 1 and _are_separate_lidars(recording, lidars)):
            lidars = [_require_unique(recording, lidars, "LiDAR", "--points (once for each)")]

    odometries = _list_topics(recording, builders.ODOMETRY)
    twists = _list_topics(recording, builders.TWIST, builders.TWIST_WITH_COVARIANCE)
    odometry = _resolve_name(recording, odometry, odometries, "Odometry")
    twist = _resolve_name(recording, twist, twists, "stamped twist")
    if odometry is None and twist is None:
        odometry = _get_if_unique(_exclude_matching(_NON_EGO_MOTION_TOPIC, odometries))
        twist = _get_if_unique(_exclude_matching(_NON_EGO_MOTION_TOPIC, twists))

    tf_topics = _list_topics(recording, builders.TF)
    tf = _select_tf_topics(tf_topics, "/tf", [image, *lidars])
    tf_static = _select_tf_topics(tf_topics, "/tf_static", [image, *lidars])
    unique_lidars = tuple(dict.fromkeys(lidars))

    imus = _list_topics(recording, builders.IMU)
    imu = _resolve_name(recording, imu, imus, "Imu")
    if imu is None:
        own_namespaces = {"/", *map(_get_namespace, (*tf, *tf_static))}
        other_robots = tuple(set(map(_get_namespace, tf_topics)) - own_namespaces)
        imus = [name for name in imus if not name.startswith(other_robots)]
        imu, imu_notes = select_best_imu(recording, imus, lidars[0], image, (*tf_static, *tf))
        notes += imu_notes
    motion_topics = odometry, twist, imu
    return TopicSelection(image, camera_info, unique_lidars, tf, tf_static, *motion_topics, tuple(notes))


def require_extrinsics(recording: Recording, topics: TopicSelection, settings: Settings) -> None:
    """Raise InputError if neither a directory's files nor a camera's `settings` give each LiDAR's pose."""
    if not isinstance(recording, FileRecording):
        return
    if apply_file_extrinsics(settings, topics.image, len(topics.points)).extrinsics:
        return
    for lidar in topics.points:
        if not {lidar, topics.image} <= recording.topics_with_extrinsics:
            scans, images = (recording.sensor_directories[name] for name in (lidar, topics.image))
            cause = f"no calibration file gives the pose of the scans in {scans} for the images in {images}"
            fix = 'give --extrinsics "x y z qx qy qz qw", or a --calibration file that has the LiDAR\'s pose'
            raise InputError(
                cause, fix if len(topics.points) == 1 else f"choose one LiDAR with --points, or {fix}"
            )


def _require_sensors(recording: Recording, images: list[str], clouds: list[str]) -> None:
    missing: dict[Sensor, str] = {}
    if not images:
        missing["camera"] = "camera image topic (Image or CompressedImage)"
    if not clouds:
        missing["LiDAR"] = "LiDAR topic (PointCloud2)"
    if missing and isinstance(recording, FileRecording):
        kinds = " and no ".join("image files" if sensor == "camera" else "scan files" for sensor in missing)
        raise InputError(f"{recording.path} has no {kinds}", "unpack both the images and the scans")
    if missing:
        advice = []
        for sensor in missing:
            advice += describe_unsupported_type(recording.other_topics, sensor, recording.live)
        fix = ". ".join(advice[:6]) or f"record a camera and a LiDAR together. {_summarize_topics(recording)}"
        raise InputError(f"{recording.path} has no {' and no '.join(missing.values())}", fix)


def _select_tf_topics(tf_topics: list[str], suffix: str, sensors: list[str]) -> tuple[str, ...]:
    """Select the `tf_topics` ending in `suffix` that belong to the robot of the `sensors` topics.

    Robots in one recording use the same frame names, on TF topics in their own namespaces.
    """
    names = [name for name in tf_topics if name.endswith(suffix)]
    matching = [
        name for name in tf_topics if any(sensor.startswith(_get_namespace(name)) for sensor in sensors)
    ]
    other_namespaces = {_get_namespace(name) for name in tf_topics if name not in matching}
    is_one_robot = not matching or (
        len(other_namespaces) == 1 and set(map(_get_namespace, matching)) == {"/"}
    )
    return tuple([name for name in names if name in matching] or (names if is_one_robot else ()))


def _list_topics(recording: Recording, *types: str) -> list[str]:
    return sorted(name for name, topic in recording.topics.items() if topic.type in types)


def _exclude_matching(pattern: re.Pattern[str], names: list[str]) -> list[str]:
    return [name for name in names if not pattern.search(name)]


def _get_if_unique(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def _require_unique(recording: Recording, names: list[str], kind: str, option: str) -> str:
    if len(names) > 1:
        noun = "directories" if isinstance(recording, FileRecording) else "topics"
        fix = f"choose with {option} from {_format_choices(recording, names)}"
        raise InputError(f"there are {len(names)} {kind} {noun}", fix)
    return names[0]


def _format_choices(recording: Recording, names: list[str]) -> str:
    """Join the topics `names`, or their directories if they are read from files."""
    if isinstance(recording, FileRecording) and recording.sensor_directories.keys() >= set(names):
        names = [recording.get_directory_name(name) for name in names]
    return ", ".join(names)


def _summarize_topics(recording: Recording) -> str:
    types = {**recording.other_topics, **{name: topic.type for name, topic in recording.topics.items()}}
    entries = [f"{name} ({type_name.rsplit('/', 1)[-1]})" for name, type_name in sorted(types.items())]
    remainder = f" and {len(entries) - 12} more" if len(entries) > 12 else ""
    return f"It has {', '.join(entries[:12])}{remainder}" if entries else "It has no messages"


def _resolve_name(recording: Recording, name: str | None, candidates: list[str], kind: str) -> str | None:
    if name is None:
        return None
    directory, name = name, "/" + name.strip("/")
    children = [candidate for candidate in candidates if candidate.startswith(f"{name}/")]
    for candidate in (name, f"{name}/compressed", _get_if_unique(children)):
        if candidate in candidates:
            return candidate
    if isinstance(recording, FileRecording) and candidates and candidates[0] in recording.sensor_directories:
        if topic := recording.find_directory_topic(directory, candidates):
            return topic
        content = "image" if kind == "image" else "scan"
        cause = f"{directory} is not one of the {content} directories of {recording.path}"
        raise InputError(cause, f"choose from {_format_choices(recording, candidates)}")
    alternatives = f"choose from {', '.join(candidates)}" if candidates else "it has none of that type"
    raise InputError(f"{recording.path} has no {kind} topic {name}", alternatives)


def _get_namespace(topic: str) -> str:
    """Return /camera/ for /camera/image_raw, /camera/image_raw/compressed and /camera/camera_info."""
    if topic.count("/") > 2 or "image" in topic:
        topic = _TRANSPORT_SUFFIX.sub("", topic)
    return topic.rsplit("/", 1)[0] + "/"


def _find_image(recording: Recording, images: list[str], infos: list[str]) -> str:
    calibrated = {_get_namespace(info) for info in infos}
    images = [name for name in images if _get_namespace(name) in calibrated] or images
    images = [name for name in images if _KITTI_MAIN_CAMERA.search(name)] or images
    if len({_get_namespace(name) for name in images}) == 1:
        variants = re.compile(r"/image(_raw|_rect|_color|_mono)*(/\w+)?$")
        if all(variants.search(name) for name in images):
            # Variants of one image. CameraInfo describes the unrectified one unambiguously.
            return min(images, key=lambda n: ("rect" in n, "mono" in n, bool(_TRANSPORT_SUFFIX.search(n)), n))
    return _require_unique(recording, images, "image", "--image")


def _find_camera_info(recording: Recording, image: str, infos: list[str]) -> str:
    """Return the topic of `infos` in the namespace of `image`, or else the one with the same frame_id."""
    candidates = [name for name in infos if _get_namespace(name) == _get_namespace(image)]
    if len(candidates) > 1:
        sizes = {name: SequenceMatcher(None, name, image).find_longest_match().size for name in candidates}
        candidates = [name for name in candidates if sizes[name] == max(sizes.values())]
    if not candidates and infos:
        frame_id = _read_frame_id(recording, image)
        candidates = [name for name in infos if _read_frame_id(recording, name) == frame_id]
    if not candidates and isinstance(recording, FileRecording):
        cause = f"no calibration file was found for the images in {recording.sensor_directories[image]}"
        details = "".join(f" ({warning})" for warning in recording.warnings)
        raise InputError(cause + details, "give one with --calibration")
    if not candidates:
        alternatives = f"choose one of {', '.join(infos)} with --camera-info, or " if infos else ""
        fix = f"{alternatives}give a calibration file with --calibration"
        raise InputError(f"{recording.path} has no CameraInfo topic for {image}", fix)
    return _require_unique(recording, candidates, "CameraInfo", "--camera-info")


def _are_separate_lidars(recording: Recording, clouds: list[str]) -> bool:
    """Return whether `clouds` have distinct frame IDs, none of which is a world, body or camera frame."""
    frames = {_read_frame_id(recording, name) for name in clouds}
    return len(frames) == len(clouds) <= MAX_LIDARS and not any(map(_NON_LIDAR_FRAME.search, frames))


def _read_frame_id(recording: Recording, topic: str) -> str:
    message = recording.read_first_message(topic)
    return "" if message is None else get_frame_id(message)
