"""The package as users install it: a wheel, and a colcon workspace."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

import depth_completion_ros

ROOT = Path(__file__).resolve().parents[2]
SOURCES = "depth_completion_ros training launch config examples resource scripts"
FILES = "setup.py setup.cfg pyproject.toml package.xml MANIFEST.in LICENSE"


def run_command(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300, **options)


@pytest.fixture
def checkout(tmp_path):
    """A copy, so that building leaves nothing in the real one."""
    copy = tmp_path / "src" / "depth_completion_ros"
    for name in SOURCES.split():
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in FILES.split():
        shutil.copy(ROOT / name, copy)
    return copy


def test_wheel_contains_code_weights_recipes_and_ros_files(checkout, tmp_path):
    pytest.importorskip("setuptools", minversion="70.1")
    built = run_command(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        checkout,
        cwd=tmp_path,
    )
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*.whl")
    assert f"-{depth_completion_ros.__version__}-" in wheel.name
    names = set(zipfile.ZipFile(wheel).namelist())

    sources = {
        Path(directory, name).relative_to(checkout).as_posix()
        for directory, _, files in os.walk(checkout / "depth_completion_ros", followlinks=True)
        for name in files
    }
    assert "depth_completion_ros/weights/default.safetensors" in sources
    assert sources - names == set()
    assert not any(name.startswith(("training/", "test/")) for name in names)
    for suffix in (
        "launch/kitti.launch.py",
        "config/depth_completion.rviz",
        "lib/depth_completion_ros/depth_completion_node",
    ):
        assert any(name.endswith(suffix) for name in names)


def test_transport_profile_is_valid_and_has_large_segment():
    """Fast DDS continues without a profile that it cannot read."""
    profile = ElementTree.parse(ROOT / "depth_completion_ros" / "ros" / "fastdds.xml")
    assert int(profile.findtext(".//{*}segment_size")) >= 8 << 20


def test_colcon_build_installs_executables_and_launch_files(checkout, tmp_path):
    pytest.importorskip("colcon_ros")
    built = run_command(sys.executable, "-m", "colcon", "build", cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    prefix = tmp_path / "install" / "depth_completion_ros"
    assert (prefix / "share/ament_index/resource_index/packages/depth_completion_ros").exists()
    assert (prefix / "share/depth_completion_ros/launch/depth_completion.launch.py").exists()
    script = "source install/setup.bash; install/*/lib/depth_completion_ros/depth-completion --version"
    assert run_command("bash", "-c", script, cwd=tmp_path).stdout.strip() == depth_completion_ros.__version__


@pytest.mark.skipif(sys.prefix == sys.base_prefix, reason="needs torch in a venv")
def test_command_reexecutes_in_active_venv_or_names_interpreter(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    python = tmp_path / "bare" / "bin" / "python"
    command = [python, "-c", "from depth_completion_ros.entry import command; command()", "--version"]
    environment = {"PYTHONPATH": str(ROOT)}

    without_venv = run_command(*command, env=environment)
    assert without_venv.returncode == 1 and without_venv.stderr.startswith(f"{python} cannot import torch")
    with_venv = run_command(*command, env={**environment, "VIRTUAL_ENV": sys.prefix})
    assert with_venv.stdout.strip() == depth_completion_ros.__version__, with_venv.stderr
