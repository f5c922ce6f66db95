"""Selection of the Fast DDS profile."""

import os
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from depth_completion_ros.ros import session

MIB = 1 << 20


@pytest.fixture
def select_profile(monkeypatch):
    """A function of /dev/shm's free MiB and the environment, which returns the variables that were added."""

    def run_selection(free_mib, **variables):
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment := dict(variables))
            patch.setattr(session.shutil, "disk_usage", lambda _: SimpleNamespace(free=free_mib * MIB))
            session.use_large_message_profile()
        return {name: value for name, value in environment.items() if name not in variables}

    return run_selection


@pytest.mark.parametrize(
    ("variables", "expected_name"),
    [
        ({}, "FASTDDS_DEFAULT_PROFILES_FILE"),
        ({"ROS_DISTRO": "lyrical"}, "FASTDDS_DEFAULT_PROFILES_FILE"),
        ({"ROS_DISTRO": "jazzy"}, "FASTRTPS_DEFAULT_PROFILES_FILE"),
        ({"ROS_DISTRO": "humble"}, "FASTRTPS_DEFAULT_PROFILES_FILE"),
    ],
)
def test_profile_variable_depends_on_distribution(select_profile, variables, expected_name):
    assert select_profile(1024, **variables) == {expected_name: str(session.PROFILE_PATH)}


@pytest.mark.parametrize(("free_mib", "segment_mib"), [(1024, 32), (64, 8)])
def test_segment_size_fits_free_shared_memory(select_profile, free_mib, segment_mib):
    (path,) = select_profile(free_mib).values()
    assert int(ElementTree.parse(path).findtext(".//{*}segment_size")) == segment_mib * MIB


def test_no_profile_is_selected_without_shared_memory_or_with_user_configuration(select_profile):
    assert not select_profile(16)
    assert not select_profile(1024, FASTRTPS_DEFAULT_PROFILES_FILE="custom.xml")
    assert not select_profile(1024, ROS_LOCALHOST_ONLY="1")


def test_node_allocates_small_segment_with_small_shared_memory(select_profile, launch_node, monkeypatch):
    (path,) = select_profile(64).values()
    for name in ("FASTDDS_DEFAULT_PROFILES_FILE", "FASTRTPS_DEFAULT_PROFILES_FILE"):
        if name in os.environ:
            monkeypatch.setenv(name, path)
    node, _ = launch_node()
    mappings = Path(f"/proc/{node.process.pid}/maps").read_text().splitlines()
    segments = {Path(line.split()[-1]) for line in mappings if "/dev/shm/fast" in line}
    assert any(8 * MIB <= segment.stat().st_size < 16 * MIB for segment in segments if segment.exists())
    assert "DEFAULT_PROFILES_FILE" not in node.log and "XMLPARSER" not in node.log
