"""What every test shares: the optional real data, and DDS kept on loopback in a domain of its own."""

import os
import sys
from pathlib import Path

import pytest

# The tests' inputs are small, and on a busy machine torch's threads spend minutes waiting for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["ROS_AUTOMATIC_DISCOVERY_RANGE"] = "LOCALHOST"
if os.environ.get("ROS_DISTRO") == "humble":
    os.environ["ROS_LOCALHOST_ONLY"] = "1"
for name in ("ROS_STATIC_PEERS", "ROS_DISCOVERY_SERVER"):
    os.environ.pop(name, None)
os.environ["ROS_DOMAIN_ID"] = str(20 + os.getpid() % 80)
os.environ.setdefault("AMENT_PREFIX_PATH", sys.prefix)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give each file to one xdist worker, and all of test/ros to the same one, so no DDS domains collide."""
    for item in items:
        group = "ros" if item.path.parent.name == "ros" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch  # Here, so that OMP_NUM_THREADS is set first.

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real recordings. Tests that need it skip without it."""
    if not (directory := os.environ.get("DEPTH_COMPLETION_TEST_DATA")):
        pytest.skip("needs real recordings: set DEPTH_COMPLETION_TEST_DATA to their directory")
    return Path(directory).resolve()


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache_directory(tmp_path_factory):
    """Exported and compiled models go to one directory for the run, not to the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
