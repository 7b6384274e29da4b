"""`graphport convert`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

import graphport as gp
from graphport import formats
from graphport.cli.data import Preparing, gather, prepares_data
from graphport.cli.numbers import POSITIVE
from graphport.cli.options import (
    PATH,
    Part,
    command,
    destinations,
    lower_option,
    names_option,
    opset_option,
    reads_model,
    to_option,
)
from graphport.cli.printing import announce, say


@command
@click.argument("src", type=PATH)
@click.argument("dst", type=PATH)
@reads_model
@to_option
@lower_option
@opset_option
@names_option("--inputs-as-nchw", help="Take these channels-last inputs channels first.")
@names_option("--outputs-as-nchw", help="Give these channels-last outputs channels first.")
@names_option("--inputs-as-nhwc", help="Take these channels-first inputs channels last.")
@names_option("--outputs-as-nhwc", help="Give these channels-first outputs channels last.")
@names_option("--rename-inputs", help="New names, in order or as OLD=NEW.")
@names_option("--rename-outputs", help="New names, in order or as OLD=NEW.")
@click.option("--float32", is_flag=True, help="Narrow float64 to float32.")
@click.option("--strip-checks", is_flag=True, help="Leave out the checks that reject bad inputs at run time.")
@click.option(
    "--dequantize", is_flag=True, help="Give a quantized model float weights, arithmetic, inputs and outputs."
)
@click.option("--optimize", is_flag=True, help="Simplify an ONNX model too, as other formats always are.")
@click.option("--float16", is_flag=True, help="Store and compute in float16, where that cannot overflow. Lossy.")
@click.option(
    "--quantize",
    type=click.Choice(["dynamic", "static", "int4"]),
    help="Round to integers. Lossy. static: int8 for convolutional networks, with --calibration; "
    "dynamic: int8 for transformers; int4: for language models.",
)
@click.option("--calibration", type=PATH, metavar="DATA", help="Examples to fit to: FILE.npz, FILE.csv or images.")
@prepares_data
@click.option(
    "--max-error", type=POSITIVE, metavar="E", help="Leave enough layers in float32 to stay under this error."
)
def convert(
    src: Path,
    dst: Path,
    part: Part,
    preparing: Preparing,
    to: str | None,
    lower: bool,
    opset: int | None,
    strip_checks: bool,
    dequantize: bool,
    optimize: bool,
    float16: bool,
    quantize: str | None,
    calibration: Path | None,
    max_error: float | None,
    **changes: list[str] | bool | None,
) -> None:
    """Convert a model to another format."""
    from graphport.exporter import export

    mode = _lossy_mode(float16, quantize, calibration, max_error)
    to = destinations(src, calibration, preparing["tokenizer"]).model(dst, to)
    formats.require_compression(to, mode)
    graph = gp.load(src, **part, checks=not strip_checks)
    if dequantize:
        graph = gp.dequantize(graph)
    asked: dict[str, Any] = {key: value for key, value in changes.items() if value}
    if asked:
        graph = gp.adapt(graph, **asked)
    if optimize:
        graph = gp.optimize(graph)
    report = None
    if mode is not None:
        from graphport import arrays, compression

        examples = None if calibration is None else arrays.loaded(gather([str(calibration)], graph, preparing))
        graph, report = compression.compress(graph, mode, examples, max_error)
    announce(export(graph, dst, to, lower, opset))
    if report is not None:
        say(str(report))


def _lossy_mode(float16: bool, quantize: str | None, calibration: Path | None, max_error: float | None) -> str | None:
    if float16 and quantize:
        raise click.UsageError("Choose one of --float16 and --quantize.")
    if not (float16 or quantize) and (calibration is not None or max_error is not None):
        raise click.UsageError("--calibration and --max-error go with --quantize or --float16.")
    return "float16" if float16 else quantize
