"""The command line: parses, calls the library and prints. Commands import what they need, so `--help` is instant."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import logging
import os
import sys
from collections.abc import Iterator

import click

import graphport as gp
from graphport import startup
from graphport.cli import bench, compare, convert, execute, grad, inspect, join, ops, train, validate
from graphport.cli.printing import drop_unwritten, say
from graphport.cli.signals import stopping_on_signals

COMMANDS = (
    convert.convert,
    join.join,
    execute.execute,
    validate.validate,
    inspect.inspect,
    compare.compare,
    bench.bench,
    grad.grad,
    train.train,
    ops.ops,
)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), err=True)


class _Program(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except gp.GraphportError as error:
            say(f"{type(error).__name__}: {error}", err=True)
        except MemoryError as error:
            say(f"MemoryError: The job needs more memory than there is. {error}", err=True)
        raise SystemExit(1)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    "graphport",
    cls=_Program,
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(gp.__version__)
def cli() -> None:
    """Convert, run, differentiate and fine-tune models, with no framework installed.

    It reads and writes ONNX, SavedModel, GraphDef (.pb), TFLite and its own .gport. It also reads Keras (.keras, .h5),
    TensorFlow.js, TensorFlow checkpoints (.meta), Deeplearning4j (.zip) and SameDiff (.fb).
    """
    log = logging.getLogger("graphport")
    log.handlers = [_Notes()]
    log.propagate = False
    log.setLevel(logging.INFO)


def main() -> None:
    """The entry point. What is set here belongs to the process, so the library leaves it alone."""
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns of faults that we then report properly
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's names need not fit the terminal's encoding
    startup.is_command = True
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "22")  # 2²² cycles; NumPy's idle threads would spin for 0.1 s
    gc.set_threshold(500_000, 20, 100)  # a graph is millions of live objects, which every collection would walk
    try:
        with _ending_quickly(), stopping_on_signals():
            cli()
    except OSError as error:  # such as from `--help` onto a full disk
        say(f"{type(error).__name__}: {error}", err=True)
        sys.exit(1)
    finally:
        drop_unwritten()


@contextlib.contextmanager
def _ending_quickly() -> Iterator[None]:
    """Leave once all exit handlers have run, before Python takes every module and graph apart."""
    status = None

    @atexit.register  # the first to be registered is the last to run
    def leave() -> None:
        if isinstance(status, int):
            drop_unwritten()
            os._exit(status)

    try:
        yield
    except SystemExit as ending:
        status = ending.code
        raise
