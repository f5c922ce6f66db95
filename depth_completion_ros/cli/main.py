"""Entry point of `depth-completion`: imports the invoked subcommand, and reports errors in one line."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from depth_completion_ros import __version__
from depth_completion_ros.errors import InputError
from depth_completion_ros.utils.text import escape_control_characters

# The summaries for `--help`. cli/NAME.py, or cli/NAME/command.py, defines the function `command`.
COMMANDS = {
    "demo": "Replay a recording into the node, and save images. Needs ROS 2.",
    "complete": "Complete one image with a sparse depth PNG or a LiDAR scan.",
    "run": "Complete every frame of a recording.",
    "convert": "Write a KITTI raw drive as a ROS 2 bag.",
    "play": "Publish a recording's topics. Needs ROS 2.",
    "doctor": "Check topics, clocks, TF, calibration and GPU.",
    "calibrate": "Refine the extrinsics and the clock offset.",
    "label": "Create a training set from a recording.",
    "train": "Train or fine-tune a network.",
    "evaluate": "Measure a model's error.",
    "export": "Export a model to ONNX.",
    "tune": "Select the fastest backend for a model on this machine.",
    "bench": "Measure the latency of each stage.",
}
_TYPER_OPTIONS: dict[str, Any] = {
    "add_completion": False,
    "pretty_exceptions_enable": False,
    "rich_markup_mode": None,
    "context_settings": {"help_option_names": ["-h", "--help"]},
}


class _LazyCommand(TyperCommand):
    """A placeholder that imports the subcommand's module when its arguments are parsed."""

    def make_context(self, *arguments: Any, **keywords: Any) -> Any:
        module = import_module(f"{__package__}.{self.name}")
        if hasattr(module, "__path__"):
            module = import_module(f"{module.__name__}.command")
        app = typer.Typer(**_TYPER_OPTIONS)
        app.command(self.name)(module.command)
        return typer.main.get_command(app).make_context(*arguments, **keywords)


def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Dense depth from a camera and a LiDAR."""
    if version:
        print(__version__)
        raise typer.Exit


def build_app() -> typer.Typer:
    """Build the application without importing any subcommand."""
    app = typer.Typer(no_args_is_help=True, **_TYPER_OPTIONS)
    app.callback(invoke_without_command=True)(_handle_global_options)
    for name, summary in COMMANDS.items():
        app.command(name, cls=_LazyCommand, short_help=summary)(lambda: None)
    return app


def _flush_stdout() -> None:
    """Raise OSError if stdout cannot be written, such as on a full disk."""
    try:
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit
        raise OSError(error.errno, error.strerror, "standard output") from error


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line `arguments`. Exits with 0, 1 for an input or I/O error, or 2 for a usage error."""
    # The exceptions report OpenCV's failures, so its own log lines are disabled (-8 is AV_LOG_QUIET).
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    try:
        try:
            build_app()(args=arguments, prog_name="depth-completion")
        finally:
            _flush_stdout()
    except (InputError, OSError) as error:
        message = (
            f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        )
        print("error:", escape_control_characters(str(message).replace("\n", " ")), file=sys.stderr)
        sys.exit(1)
