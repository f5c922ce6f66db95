"""An evaluation's results as tables, for the terminal and for the report."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from depth_completion_ros.training.evaluation.metrics import Metrics
from depth_completion_ros.utils.text import escape_control_characters

_HEADINGS = {
    "rmse_mm": "RMSE mm",
    "mae_mm": "MAE mm",
    "irmse_per_km": "iRMSE 1/km",
    "imae_per_km": "iMAE 1/km",
    "rmse_m": "RMSE m",
    "rel": "REL",
    "delta1_percent": "d1 %",
    "delta2_percent": "d2 %",
    "delta3_percent": "d3 %",
    "image_percent": "image %",
    "envelope_percent": "scan envelope %",
    "keypoints_percent": "ORB keypoints in it %",
    "outliers_percent": "over 10% off %",
    "labels_kept_percent": "labels kept %",
    "sky_masked_percent": "sky masked %",
    "rmse_mm_by_confidence": "RMSE mm, confident 95%",
    "rmse_mm_by_depth_range": "RMSE mm, smoothest 95%",
    "linear_mae_mm": "linear MAE mm",
    "visible_linear_mae_mm": "linear MAE mm, visible",
    "visible_ratio": "ratio, visible",
}


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]


def build_tables(evaluation: dict[str, Any], details: bool) -> Iterator[Table]:
    """Tabulate the JSON output `evaluation`. `details` adds the mask, confidence and region metrics."""
    if results := evaluation.get("results"):
        first = results[0]
        title = f"{first['data']}: {first['frames']} frames, {first['crop']}"
        title += f", {first['labels']} labels" if "labels" in first else ""
        title += "" if first["seed"] is None else f", seed {first['seed']}"
        rows = [row for result in results for row in _flatten_rows({result["input"]: result["methods"]})]
        yield _build_table(title, ["input", "method"], rows)
        if "coverage" in first:
            rows = [([result["input"]], result["coverage"]) for result in results]
            yield _build_table("Coverage of the published depth", ["input"], rows)
        if details and "regions" in first:
            yield _build_table(
                "Mask and confidence", ["input"], [([r["input"]], r["masking"]) for r in results]
            )
            for result in results:
                title = f"By range and at edges, {result['input']}"
                yield _build_table(title, ["pixels", "method"], _flatten_rows(result["regions"]))
    if rigs := evaluation.get("rigs"):
        rows = [([name], metrics) for name, metrics in rigs["rigs"].items()]
        rows.append((["mean"], {name: rigs[f"mean_{name}"] for name in ("ratio", "visible_ratio")}))
        yield _build_table(f"{rigs['data']}: {rigs['crop']}, every fifth ring held out", ["rig"], rows)
    if stripes := evaluation.get("stripes"):
        rows = [([case], {"pixels within 0.5%, %": percent}) for case, percent in stripes.items()]
        yield _build_table("Stripes on a generated wall, 16 lines", ["case"], rows)
    if planner := evaluation.get("planner"):
        rows = [(labels, {"measured": value}) for labels, value in _flatten_rows(planner["figures"])]
        title = f"{planner['data']}: {planner['frames']} frames, as published"
        yield _build_table(title, ["measure", "case"], rows)
    if checks := evaluation.get("checks"):
        yield _build_table("Summary", ["check"], [([c["check"]], {"measured": c["value"]}) for c in checks])


def _flatten_rows(nested: dict[str, dict[str, Any]]) -> list[tuple[list[str], Any]]:
    return [([key, subkey], value) for key, inner in nested.items() for subkey, value in inner.items()]


def _build_table(title: str, label_headings: list[str], rows: list[tuple[list[str], Metrics]]) -> Table:
    names = list(dict.fromkeys(name for _, metrics in rows for name in metrics))
    cells = [[*labels, *(_format_number(metrics.get(name)) for name in names)] for labels, metrics in rows]
    return Table(title, label_headings + [_HEADINGS.get(name, name) for name in names], cells)


def print_table(table: Table) -> None:
    """Print `table` to stdout, with control characters escaped."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    rich_table = RichTable(*table.headings, box=box.SIMPLE_HEAD)
    for row in table.rows:
        rich_table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    console.print(escape_control_characters(table.title), soft_wrap=True)
    console.print(rich_table)


def _format_number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.{1 if abs(value) > 100 else 2 if abs(value) >= 2 else 3}f}"
