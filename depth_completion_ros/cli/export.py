"""`depth-completion export`."""

from pathlib import Path
from typing import Annotated

import typer

from depth_completion_ros.cli.options import Json, Model, Overwrite
from depth_completion_ros.cli.terminal import print_json, print_lines
from depth_completion_ros.errors import InputError
from depth_completion_ros.io.atomic_files import write_atomically
from depth_completion_ros.utils.extras import require_modules
from depth_completion_ros.utils.limits import check_image_size


def command(
    out: Annotated[Path, typer.Argument(help="The .onnx file to write.")],
    model: Model = "default",
    width: Annotated[int, typer.Option(help="Width of the images that the graph takes.")] = 1216,
    height: Annotated[int, typer.Option(help="Height of the images that the graph takes.")] = 352,
    half: Annotated[
        bool, typer.Option("--half", help="Make the trunk fp16. Depth arithmetic stays fp32.")
    ] = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write a model as ONNX, pre-fill and masking included, after checking it against PyTorch."""
    from depth_completion_ros.io.output import OutputFile

    file = OutputFile(out, (".onnx",), overwrite, [model])
    check_image_size(width, height)
    require_modules("export", "onnx", "onnxscript", "onnxruntime")

    from depth_completion_ros.completer import load_model
    from depth_completion_ros.inference.backends.export import export_model

    graph, agreement = export_model(load_model(model), (height, width), half)
    if not agreement.is_within_tolerance(half):
        raise InputError(f"nothing was written, since the graph does not match PyTorch: {agreement}")
    write_atomically(file.prepare_path(), graph)
    if as_json:
        print_json(agreement)
    else:
        print_lines(
            f"wrote {out}; its depth differs from PyTorch's by {agreement.mean_relative_depth:.1e} on average"
        )
