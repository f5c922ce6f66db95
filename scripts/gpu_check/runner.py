"""Runs checks as child processes, and formats their results as a Markdown report."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MAX_OUTPUT_LINES = 60


class Check(NamedTuple):
    name: str
    command: Sequence[str]


class CheckResult(NamedTuple):
    name: str
    status: str
    """`passed`, or the reason for the failure."""
    duration_s: float
    output: str


def run_check(check: Check, deadline_s: float, log_directory: Path) -> CheckResult:
    """Run `check` until it exits or `time.monotonic()` reaches `deadline_s`. A failure is not raised."""
    start_s = time.monotonic()
    log_path = log_directory / f"{check.name.replace(' ', '_')}.log"
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            check.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        ) as child,
    ):
        try:
            exit_status = child.wait(max(0, deadline_s - start_s))
            status = f"failed with exit status {exit_status}" if exit_status else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            # The group includes compile workers and the node, which would keep using the GPU.
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
    print(f"{check.name}: {status}", flush=True)
    return CheckResult(check.name, status, time.monotonic() - start_s, log_path.read_text(errors="replace"))


def format_report(environment: Mapping[str, str], results: Sequence[CheckResult]) -> str:
    """Format the environment, a summary table and the end of each check's output, without home paths."""
    lines = ["# GPU check", "", *(f"- {name}: {value}" for name, value in environment.items()), ""]
    lines += ["| Check | Status | Seconds |", "| --- | --- | --- |"]
    lines += [f"| {result.name} | {result.status} | {result.duration_s:.0f} |" for result in results]
    for result in results:
        # An indented block stays text whatever the output contains.
        output = re.sub(r"\x1b\[[0-9;]*m", "", result.output).splitlines()[-MAX_OUTPUT_LINES:]
        lines += ["", f"## {result.name}", "", *(f"    {line}".rstrip() for line in output)]
    return "\n".join(lines).replace(f"{Path.cwd()}/", "").replace(f"{Path.home()}/", "~/") + "\n"
