"""Lazy loading of subcommands, shared options, signal handling and progress output."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import typer

from depth_completion_ros.cli import options
from depth_completion_ros.cli.main import COMMANDS
from depth_completion_ros.settings import Settings
from depth_completion_ros.utils.progress import JobMonitor, track_progress
from depth_completion_ros.utils.signals import catch_stop_signals


def run_and_list_modules(*arguments):
    """Run the command line in a new process. Returns its stdout and the set of imported modules."""
    code = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr));"
        "from depth_completion_ros.cli.main import main; main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
    )
    return result.stdout, set(result.stderr.split())


def test_help_lists_all_commands_without_importing_them():
    text, modules = run_and_list_modules("--help")
    assert all(f"  {name} " in text for name in COMMANDS)
    assert not modules & {"torch", "numpy", "cv2", "rosbags", "mcap", "rclpy"}


def test_command_help_imports_only_that_command():
    text, modules = run_and_list_modules("run", "-h")
    assert "--clock-offset" in text and not modules & {"torch", "rclpy"}
    assert [name for name in COMMANDS if f"depth_completion_ros.cli.{name}" in modules] == ["run"]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_prints_help(cli, name):
    assert cli(name, "--help").out.startswith(f"Usage: depth-completion {name} ")


def test_given_option_equal_to_default_overrides_base_settings():
    parsed = []
    app = typer.Typer()

    @app.command()
    @options.add_source_options
    def record_inputs(inputs: options.SourceOptions):
        parsed.append(inputs)

    app(["--deskew", "--clock-offset", "0"], standalone_mode=False)
    assert parsed[0].settings.model_fields_set == {"deskew", "clock_offset"}
    base = options.SourceOptions(Settings(deskew=False, clock_offset=0.25, gather_scans=3))
    settings = parsed[0].apply_defaults(base).settings
    assert (settings.deskew, settings.clock_offset, settings.gather_scans) == (True, 0, 3)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_sets_event_and_aborts_on_repeat(signal_number):
    previous_handler = signal.getsignal(signal_number)
    with catch_stop_signals(abort_on_repeat=False) as stop:
        signal.raise_signal(signal_number)
        signal.raise_signal(signal_number)
        assert stop.is_set()
    with catch_stop_signals() as stop:
        signal.raise_signal(signal_number)
        assert stop.is_set()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal_number)
    assert signal.getsignal(signal_number) == previous_handler


def test_catch_stop_signals_on_worker_thread_installs_no_handler():
    def get_handler():
        with catch_stop_signals():
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_handler).result() == signal.getsignal(signal.SIGINT)


def test_progress_without_terminal_logs_every_tenth(capsys):
    assert list(track_progress(range(200), "job", 200)) == list(range(200))
    JobMonitor().log("error", "a monitor without a title prints nothing")
    assert capsys.readouterr().err.splitlines() == [f"job: {count} of 200" for count in range(20, 201, 20)]
