"""Generate tf2_msgs inside the running venv: the ROS wheels lack it, and /tf needs its one message."""

import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

SOURCES = {
    "msg/TFMessage.msg": "geometry_msgs/TransformStamped[] transforms\n",
    "CMakeLists.txt": """\
cmake_minimum_required(VERSION 3.20)
project(tf2_msgs)
find_package(ament_cmake REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(rosidl_default_generators REQUIRED)
rosidl_generate_interfaces(tf2_msgs msg/TFMessage.msg DEPENDENCIES geometry_msgs SKIP_GROUP_MEMBERSHIP_CHECK)
ament_package()
""",
    "package.xml": """\
<package format="3">
  <name>tf2_msgs</name>
  <version>0.0.0</version>
  <description>TFMessage alone</description>
  <maintainer email="maintainers@example.invalid">The depth_completion_ros maintainers</maintainer>
  <license>Apache-2.0</license>
  <export><build_type>ament_cmake</build_type></export>
</package>
""",
}


def repair_include_paths(prefix: Path) -> None:
    """The wheels name the Python and NumPy headers of the machine that built them."""
    for path in prefix.glob("share/*/cmake/export_*generator_pyExport.cmake"):
        text = re.sub(r'/[^";]*/numpy/_?core/include', np.get_include(), path.read_text())
        text = re.sub(r'/[^";]*/include/python3\.\d+', sysconfig.get_path("include"), text)
        path.unlink()  # an installer may have hard-linked the file into its cache
        path.write_text(text)


def main() -> None:
    prefix = Path(sys.prefix)
    if sys.prefix == sys.base_prefix:
        sys.exit("Run this with the Python of the venv that holds the ROS wheels.")
    repair_include_paths(prefix)
    environment = {**os.environ, "AMENT_PREFIX_PATH": sys.prefix, "CMAKE_PREFIX_PATH": sys.prefix}
    environment["PATH"] = f"{prefix / 'bin'}{os.pathsep}{environment['PATH']}"
    with tempfile.TemporaryDirectory() as directory:
        for name, text in SOURCES.items():
            Path(directory, name).parent.mkdir(exist_ok=True)
            Path(directory, name).write_text(text)
        options = [f"-DCMAKE_INSTALL_PREFIX={prefix}", f"-DPython3_EXECUTABLE={sys.executable}"]
        for step in (
            ["-B", "build", "-DBUILD_TESTING=OFF", *options],
            ["--build", "build", "-j2"],
            ["--install", "build"],
        ):
            result = subprocess.run(
                ["cmake", *step], cwd=directory, env=environment, capture_output=True, text=True
            )
            if result.returncode:
                sys.exit(
                    f"{result.stdout}{result.stderr}\n`cmake {' '.join(step)}` failed; its output is above. "
                    "The build needs make, a C++ compiler, Python's headers and all of requirements/ros.in."
                )


if __name__ == "__main__":
    main()
