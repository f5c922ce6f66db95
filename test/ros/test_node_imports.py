"""On Python 3.14, concurrent imports can deadlock, so the node's threads must import nothing."""

import ast
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import cv2
import pytest

pytest.importorskip("rclpy")

from ros_rig import POSE
from sensor_msgs.msg import CompressedImage

from depth_completion_ros.pipeline.outputs.topics import OUTPUTS

MARKER = "imported off the main thread:"
# The real node, which prints each module that a thread other than the main one loads.
TRACING_NODE_SCRIPT = f"""
    import sys, threading

    class ImportTracer:
        def find_spec(self, name, path, target=None):
            if threading.current_thread() is not threading.main_thread():
                print({MARKER!r}, name, threading.current_thread().name, flush=True)

    sys.meta_path.insert(0, ImportTracer())
    from depth_completion_ros.entry import node
    node()
"""


# These are not on a frame's path: file readers, and loaders of optional packages.
EXEMPT_MODULES = (
    "depth_completion_ros.io.",
    "depth_completion_ros.recordings.",
    "depth_completion_ros.ros.synchronizer",
    "depth_completion_ros.inference.backends.",
)


def find_function_level_imports(path):
    for function in ast.walk(ast.parse(Path(path).read_text())):
        for statement in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
            if isinstance(statement, ast.Import):
                yield from (alias.name for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom):
                yield statement.module


def test_importing_node_loads_every_deferred_module():
    code = (
        "import json, sys, depth_completion_ros.ros.node;"
        "print(json.dumps({name: str(vars(module).get('__file__')) for name, module in sys.modules.items()"
        " if isinstance(module, type(sys))}))"
    )
    paths = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    deferred = {
        imported_name
        for name, path in paths.items()
        if name.startswith("depth_completion_ros.") and not name.startswith(EXEMPT_MODULES)
        for imported_name in find_function_level_imports(path)
    }
    assert deferred - paths.keys() == set()


@pytest.mark.parametrize("model", ["default", "classical"])
def test_node_threads_import_no_module(launch_node, model):
    command = [sys.executable, "-c", textwrap.dedent(TRACING_NODE_SCRIPT)]
    node, rig = launch_node(command=command, model=model, extrinsics=POSE, gather_scans=2)
    outputs = [node.record_output(f"~/{name}") for name in OUTPUTS]
    rig.advertise().node.destroy_publisher(rig.publishers["image"])
    rig.publishers["image"] = rig.node.create_publisher(CompressedImage, "image/compressed", 10)
    jpeg = cv2.imencode(".jpg", rig.image)[1].tobytes()

    def compress_image(messages):
        messages["image"] = CompressedImage(header=messages["image"].header, format="jpeg", data=jpeg)

    rig.modify_messages = compress_image
    rig.start_streaming()
    node.assert_becomes_true(lambda: min(map(len, outputs)) >= 30, "30 frames on every output")
    assert node.set_parameter("output_scale", 0.5).successful
    node.assert_becomes_true(lambda: node.depths[-1].width == 80, "scaled depth")
    assert node.process.stop() == 0
    assert [line for line in node.log.splitlines() if MARKER in line] == []
    assert "Traceback" not in node.log
