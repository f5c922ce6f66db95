import os
import subprocess
import sys
import time
from pathlib import Path

from scripts.gpu_check.runner import Check, format_report, run_check

ROOT = Path(__file__).resolve().parents[2]


def test_gpu_check_without_gpu_names_cause_and_exits_with_1(tmp_path):
    command = [sys.executable, "-m", "scripts.gpu_check", "--out", tmp_path / "output"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.startswith("No GPU")
    assert not (tmp_path / "output").exists()


def test_report_lists_failed_timed_out_and_passed_checks(tmp_path):
    scripts = {"crash": "echo ~/secret '```'; exit 3", "hang": "sleep 60", "success": "echo 1.5 ms"}
    results = [
        run_check(
            Check(name, ["sh", "-c", script]), time.monotonic() + (0 if name == "hang" else 60), tmp_path
        )
        for name, script in scripts.items()
    ]
    assert [result.status for result in results] == ["failed with exit status 3", "timed out", "passed"]
    report = format_report({"torch": "2.16"}, results)
    assert "- torch: 2.16" in report and "| hang | timed out |" in report
    assert "\n    ~/secret ```\n" in report and "\n    1.5 ms\n" in report
