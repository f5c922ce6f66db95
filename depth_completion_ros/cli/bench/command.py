"""`depth-completion bench`."""

import json
import re
from enum import Enum
from typing import Annotated, Any

import typer

from depth_completion_ros.cli.options import Device, Json
from depth_completion_ros.errors import InputError
from depth_completion_ros.utils.limits import check_image_size, check_point_count
from depth_completion_ros.utils.progress import monitor_job

KITTI_CASE = "1216x352:120000"
SWEEP_CASES = ("640x480:30000", KITTI_CASE, "1216x352:2000000", "1920x1200:260000", "3840x2160:2000000")
_COLUMNS = ("size", "points", "interface", "stage", "p50_ms", "p99_ms", "runs", "host_mib", "gpu_mib")


class BenchmarkSuite(str, Enum):
    complete = "complete"
    frame = "frame"
    run = "run"
    node = "node"
    start = "start"
    training = "training"
    guidance = "guidance"
    launches = "launches"


def command(
    suites: Annotated[
        list[BenchmarkSuite] | None,
        typer.Argument(help="The suites to run.", show_default="complete frame run"),
    ] = None,
    model: Annotated[
        str,
        typer.Option(help="A shipped model, `classical`, a checkpoint, or a preset (with random weights)."),
    ] = "default",
    device: Device = "auto",
    case: Annotated[
        list[str] | None,
        typer.Option(help="WIDTHxHEIGHT:POINTS. Repeat it for several.", show_default=KITTI_CASE),
    ] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help=f"Measure {', '.join(SWEEP_CASES)}.")] = False,
    seconds: Annotated[float, typer.Option(min=0, max=600, help="Seconds to time each Python call.")] = 3.0,
    as_json: Json = False,
) -> None:
    """Time the Python calls, `run`, the node, startup or a training step, or count costs without a GPU."""
    cases = [_parse_case(text) for text in [*(case or ()), *(SWEEP_CASES if sweep else ())] or [KITTI_CASE]]
    # These import torch, which --help does not need.
    from depth_completion_ros.cli.bench.gpu_work import count_gpu_work
    from depth_completion_ros.cli.bench.suites import describe_machine, load_benchmark_model, run_suite
    from depth_completion_ros.training.evaluation.tables import Table, print_table
    from depth_completion_ros.training.guidance_costs import build_cost_table, measure_guidance_costs

    rows: list[dict[str, Any]] = []
    report: dict[str, Any] = {"model": model, "machine": describe_machine(device), "timings": rows}
    with monitor_job("bench") as monitor:
        for name in [suite.value for suite in suites or ()] or ["complete", "frame", "run"]:
            monitor.log("info", f"measuring {name}")
            if name == "guidance":
                report[name] = measure_guidance_costs()
            elif name == "launches":
                network = load_benchmark_model(model)
                report[name] = [{"size": f"{w}x{h}", **count_gpu_work(network, (h, w))} for w, h, _ in cases]
            else:
                for dimensions in cases:
                    rows += run_suite(name, model, device, dimensions, seconds)
                    if monitor.stop.is_set():
                        raise typer.Abort
    if as_json:
        print(json.dumps(report, indent=2))
        return
    print(f"model {model};", ", ".join(f"{name} {value}" for name, value in report["machine"].items()))
    if rows:
        backends = "; ".join(dict.fromkeys(row["path"] for row in rows if "path" in row))
        cells = [[_format_cell(column, row.get(column)) for column in _COLUMNS] for row in rows]
        print_table(Table(backends, list(_COLUMNS), cells))
    for row in report.get("launches", ()):
        print(
            "{size}: the eager GPU graph has {launches} launches and moves {traffic_gb:.2f} GB".format(**row)
        )
    if "guidance" in report:
        print_table(build_cost_table(report["guidance"]))


def _parse_case(text: str) -> tuple[int, int, int]:
    if not (match := re.fullmatch(r"(\d+)x(\d+):([1-9]\d{2,})", text)):
        fix = f"give WIDTHxHEIGHT:POINTS with 100 points or more, such as {KITTI_CASE}"
        raise InputError(f"--case is {text!r}", fix)
    width, height, point_count = map(int, match.groups())
    check_image_size(width, height)
    check_point_count(point_count)
    return width, height, point_count


def _format_cell(column: str, value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.2f}" if column.endswith("_ms") else f"{value:.0f}"
    return "" if value is None else str(value)
