"""The alignment thread imports no module, because concurrent first imports deadlock on Python 3.14."""

import os
import subprocess
import sys
from pathlib import Path

# The two extrinsics errors exercise the rotation fit and the hypothesis search.
SCRIPT = """
import sys, threading

class ImportRecorder:
    def find_spec(self, name, path=None, target=None):
        if threading.current_thread().name == "alignment":
            print(name)

sys.meta_path.insert(0, ImportRecorder())
import edge_rig

for extrinsics in (edge_rig.rotate_extrinsics(yaw=1), edge_rig.rotate_extrinsics(roll=180)):
    pipeline = edge_rig.make_pipeline(extrinsics, live=True)
    for index in range(12):
        edge_rig.process_frames(pipeline, [index])
        for thread in threading.enumerate():
            if thread.name == "alignment":
                thread.join()
    assert pipeline.camera_pipelines[""].alignment.states == {"points": "misaligned"}
"""


def test_alignment_thread_imports_no_module_with_cold_or_warm_kernel_cache(tmp_path):
    search_path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": search_path, "NUMBA_CACHE_DIR": str(tmp_path)}
    for cache_state in ("cold", "warm"):
        process = subprocess.run(
            [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, timeout=300
        )
        assert process.returncode == 0, process.stderr
        assert process.stdout.split() == [], cache_state
