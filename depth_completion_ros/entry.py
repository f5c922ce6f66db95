"""The installed commands. They start under whichever interpreter built the package.

colcon usually runs under the system's Python while torch lives in a venv, so a command whose interpreter
lacks a library re-executes in the active venv, or names the interpreter and the missing libraries.
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

_LIBRARIES = ("torch", "cv2", "scipy", "safetensors", "typer", "rich")


def _require_libraries(modules: tuple[str, ...], entry: str) -> None:
    missing = [name for name in modules if find_spec(name) is None]
    if not missing:
        return
    venv = Path(os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX") or sys.prefix)
    python = venv / "bin" / "python3"
    # The variable prevents an endless exec loop if the venv is broken.
    if (
        venv.resolve() != Path(sys.prefix).resolve()
        and python.exists()
        and "_DEPTH_REEXECUTED" not in os.environ
    ):
        # -P is missing from Python 3.10; the working directory must not shadow the installed package.
        code = f"import sys; sys.path[:1] = []; sys.argv[0] = {sys.argv[0]!r}; "
        code += f"from {__name__} import {entry}; {entry}()"
        os.execve(python, [str(python), "-c", code, *sys.argv[1:]], {**os.environ, "_DEPTH_REEXECUTED": "1"})
    if missing == ["rclpy"]:
        fix = "source your ROS 2 setup.bash, and use the Python version that ROS was built for"
    else:
        fix = "activate the venv that has the package's requirements, or launch with venv:=/path/to/venv"
    sys.exit(f"{sys.executable} cannot import {', '.join(missing)}: {fix}.")


def _disable_spin_wait() -> None:
    """torch's threads spin while they wait for each other, which stalls them once the cores are busy."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def command() -> None:
    """`depth-completion`."""
    _require_libraries(_LIBRARIES, "command")
    _disable_spin_wait()
    from depth_completion_ros.cli.main import main

    main()


def node() -> None:
    """`depth_completion_node`."""
    _require_libraries((*_LIBRARIES, "rclpy"), "node")
    _disable_spin_wait()
    from depth_completion_ros.ros.main import main

    main()
