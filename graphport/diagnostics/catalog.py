"""The ops that graphport knows, read from the declarations and rules themselves."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from graphport import autodiff
from graphport.exporter import tensorflow as tensorflow_exporter
from graphport.exporter import tflite as tflite_exporter
from graphport.importer import dl4j as dl4j_importer
from graphport.importer import keras as keras_importer
from graphport.importer import samediff as samediff_importer
from graphport.importer import tensorflow as tensorflow_importer
from graphport.importer import tflite as tflite_importer
from graphport.ir.own import OWN_OPS, OwnOp
from graphport.ir.signatures import NEWEST_OPSET, first_opset


def catalog() -> dict[str, Any]:
    return {
        "own": [_entry(declared) for _, declared in sorted(OWN_OPS.items())],
        "tensorflow_import": tensorflow_importer.supported_ops(),
        "keras_import": keras_importer.supported_ops(),
        "tflite_import": tflite_importer.supported_ops(),
        "dl4j_import": dl4j_importer.supported_ops(),
        "samediff_import": samediff_importer.supported_ops(),
        "tensorflow_export": _standard(tensorflow_exporter.TARGET.supported_ops()),
        "tflite_export": _standard(tflite_exporter.TARGET.supported_ops()),
        "differentiable": _standard(autodiff.differentiable_ops()),
    }


def _entry(declared: OwnOp) -> dict[str, Any]:
    return {
        "name": declared.name,
        "onnx": None,
        "tensorflow": declared.tensorflow,
        "backprop": declared.backprop,
        "lowers": declared.compute is None,
        "summary": (declared.body.__doc__ or "").partition("\n")[0],
    }


def _standard(op_types: Iterable[str]) -> list[str]:
    """Without our own ops, and those that are too new for onnxruntime."""
    return [name for name in op_types if name not in OWN_OPS and (first_opset(name) or 0) <= NEWEST_OPSET]
