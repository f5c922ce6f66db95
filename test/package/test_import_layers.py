"""Imports point down, and only ros/ imports ROS."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = "depth_completion_ros"
ROOT = Path(__file__).resolve().parents[2] / PACKAGE


def test_import_contracts_are_satisfied():
    pytest.importorskip("importlinter", reason="needs import-linter")
    # The linter turns off every logger that exists, so it gets a process of its own.
    code = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_every_source_directory_is_a_package():
    """setup.py would leave it out of the wheel."""
    walk = os.walk(ROOT, followlinks=True)
    code = [(directory, files) for directory, _, files in walk if any(name.endswith(".py") for name in files)]
    assert [directory for directory, files in code if "__init__.py" not in files] == []


@pytest.mark.parametrize("module", ["cli.main", "ros.main"])
def test_entry_module_imports_neither_torch_nor_ros(module):
    """So that --help is quick, and so that Ctrl-C is handled from the first moment."""
    code = f"import sys, {PACKAGE}.{module} as m; getattr(m, 'build_app', int)(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "rclpy", "rosbags"} & set(loaded.split())
