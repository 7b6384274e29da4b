"""Convert, run, shrink, differentiate and fine-tune models, with no framework installed.

Importing the package loads nothing heavy: each name brings in its own module on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from graphport.errors import (
    Diverged,
    GraphportError,
    InvalidInput,
    InvalidModel,
    NoOpNameFound,
    NotDifferentiable,
    Problem,
    Unsupported,
    WriteFailed,
)

if TYPE_CHECKING:
    from graphport import ops
    from graphport.autodiff import grad
    from graphport.compression import quantize
    from graphport.diagnostics.compare import compare
    from graphport.diagnostics.validate import validate
    from graphport.exporter import save
    from graphport.importer import inspect, load
    from graphport.ir import Graph, GraphBuilder
    from graphport.passes.adapt import adapt
    from graphport.passes.checks import strip_checks
    from graphport.passes.dequantize import dequantize
    from graphport.passes.join import join
    from graphport.passes.lower import lowered as lower
    from graphport.passes.pipelines import optimized as optimize
    from graphport.runtime.session import Session
    from graphport.training.fit import fit
    from graphport.training.heads import extend, new_head
    from graphport.training.trainer import Trainer

__version__ = "0.2.0"

_HOMES = {
    "Graph": "ir:Graph",
    "GraphBuilder": "ir:GraphBuilder",
    "Session": "runtime.session:Session",
    "Trainer": "training:Trainer",
    "adapt": "passes.adapt:adapt",
    "compare": "diagnostics.compare:compare",
    "dequantize": "passes.dequantize:dequantize",
    "extend": "training.heads:extend",
    "fit": "training:fit",
    "grad": "autodiff:grad",
    "inspect": "importer:inspect",
    "join": "passes.join:join",
    "load": "importer:load",
    "lower": "passes.lower:lowered",
    "new_head": "training.heads:new_head",
    "ops": "ops:",
    "optimize": "passes.pipelines:optimized",
    "quantize": "compression:quantize",
    "save": "exporter:save",
    "strip_checks": "passes.checks:strip_checks",
    "validate": "diagnostics.validate:validate",
}

__all__ = [
    "Diverged",
    "Graph",
    "GraphBuilder",
    "GraphportError",
    "InvalidInput",
    "InvalidModel",
    "NoOpNameFound",
    "NotDifferentiable",
    "Problem",
    "Session",
    "Trainer",
    "Unsupported",
    "WriteFailed",
    "adapt",
    "compare",
    "dequantize",
    "extend",
    "fit",
    "grad",
    "inspect",
    "join",
    "load",
    "lower",
    "new_head",
    "ops",
    "optimize",
    "quantize",
    "save",
    "strip_checks",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphport' has no attribute {name!r}")
    module, _, attribute = _HOMES[name].partition(":")
    home = importlib.import_module(f"graphport.{module}")
    return globals().setdefault(name, getattr(home, attribute) if attribute else home)


def __dir__() -> list[str]:
    return __all__
