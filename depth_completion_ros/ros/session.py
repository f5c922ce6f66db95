"""Initialization and shutdown of ROS in a process. Importing this module does not require ROS."""

import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from depth_completion_ros.errors import InputError
from depth_completion_ros.utils.signals import catch_stop_signals

PROFILE_PATH = Path(__file__).with_name("fastdds.xml")
_PROFILE_VARIABLE = "FASTDDS_DEFAULT_PROFILES_FILE"
_LEGACY_PROFILE_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"
_MIB = 1 << 20


def require_ros(command: str) -> None:
    """Raise InputError, naming `command`, unless this interpreter can import rclpy."""
    try:
        import rclpy  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"{command} needs ROS 2, and {sys.executable} cannot import rclpy ({error}): "
            "source your ROS 2 setup.bash, or run `make venv` in a checkout and use its .venv"
        ) from error


def isolate_ros_domain() -> None:
    """Restrict this process and its children to loopback, with a ROS_DOMAIN_ID other than the current one."""
    domain_id = 20 + os.getpid() % 80
    if str(domain_id) == os.environ.get("ROS_DOMAIN_ID"):
        domain_id += 1
    os.environ.update(ROS_DOMAIN_ID=str(domain_id), ROS_AUTOMATIC_DISCOVERY_RANGE="LOCALHOST")
    if os.environ.get("ROS_DISTRO") == "humble":
        os.environ["ROS_LOCALHOST_ONLY"] = "1"
    for name in ("ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER"):
        os.environ.pop(name, None)


def use_large_message_profile() -> None:
    """Select the shipped Fast DDS profile, unless the user has configured the transport.

    With less than 256 MiB free in /dev/shm (Docker's default is 64 MiB), its segment is 8 MiB, not 32 MiB.
    """
    variables = {_PROFILE_VARIABLE, _LEGACY_PROFILE_VARIABLE, "FASTDDS_BUILTIN_TRANSPORTS"}
    if variables & os.environ.keys() or any(Path().glob("DEFAULT_FAST*_PROFILES.xml")):
        return
    free_bytes = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0
    # ROS_LOCALHOST_ONLY does not bind the profile's UDP transport to loopback.
    if free_bytes < 24 * _MIB or os.environ.get("ROS_LOCALHOST_ONLY") == "1":
        return
    path = PROFILE_PATH
    if free_bytes < 256 * _MIB:
        # Fast DDS reads only named files. This user's processes share one copy, replaced atomically.
        with tempfile.NamedTemporaryFile("w", dir="/dev/shm", delete=False) as file:
            file.write(PROFILE_PATH.read_text().replace(str(32 * _MIB), str(8 * _MIB)))
        path = Path(file.name).replace(f"/dev/shm/depth_completion_ros_{os.getuid()}.xml")
    is_legacy = os.environ.get("ROS_DISTRO") in ("humble", "iron", "jazzy")
    os.environ[_LEGACY_PROFILE_VARIABLE if is_legacy else _PROFILE_VARIABLE] = str(path)


@contextmanager
def open_ros_session(arguments: Sequence[str] = ()) -> Iterator[threading.Event]:
    """Initialize rclpy. Yields an event that SIGINT and SIGTERM set, while ROS stays usable for cleanup."""
    import rclpy
    from rclpy.signals import SignalHandlerOptions

    use_large_message_profile()
    try:
        rclpy.init(args=list(arguments), signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        is_mixed_list = "same type" in str(error)
        hint = " (write every number of a list with a decimal point, such as 0.0)" if is_mixed_list else ""
        raise InputError(f"ROS rejected its arguments{hint}: {' '.join(str(error).split())}") from error
    with catch_stop_signals(abort_on_repeat=False) as stop:  # `ros2 launch` repeats the terminal's SIGINT
        try:
            yield stop
        finally:
            rclpy.try_shutdown()
