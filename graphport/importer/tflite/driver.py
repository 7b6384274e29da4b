"""Runs TFLite's operators through the rules, and does what they have in common: quantization and fused activations.

Quantized tensors flow as their stored integers. A rule gets real values, and what it returns is quantized again,
which gives the form in which ONNX runtimes recognize an integer operator. One that asks for `Quantized` gets that.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from graphport.errors import InvalidModel, Unsupported
from graphport.importer.dataflow import DataflowDriver
from graphport.importer.driver import Value, flattened
from graphport.importer.program import Node, Program
from graphport.ir import Tensor, op, values
from graphport.ir.rules import Rule, RuleTable, op_set
from graphport.maths.integers import Quantization, Quantized

MaybeQuantized: TypeAlias = Tensor | Quantized

FLEX = "Flex"  # begins the name of an operator that is TensorFlow's

# Names that begin with an underscore are not the file's. Of the options that a rule need not read, the driver applies
# the first; the others choose among LiteRT's kernels, or repeat what the tensors say.
RULES = RuleTable(ignores=("fused_activation_function", "asymmetric_quantize_inputs", "quantized_bias_type"))

_BOUNDS = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}

# These take no notice of quantization.
_ON_STORED = op_set("""
    ASSIGN_VARIABLE BITCAST BITWISE_XOR CAST DENSIFY IF PAD PADV2 RANK READ_VARIABLE RIGHT_SHIFT SHAPE STABLEHLO_CASE
    STABLEHLO_COMPOSITE STABLEHLO_WHILE WHILE _CALL _RESOURCE
""")
# These only move elements, so they too copy the stored integers.
_MOVES = op_set("""
    BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE EXPAND_DIMS FILL GATHER GATHER_ND MIRROR_PAD RESHAPE REVERSE_SEQUENCE
    REVERSE_V2 SLICE SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK
""")


@dataclass(frozen=True)
class Slot:
    """What the file says of a tensor. Its shape is only believed of inputs: LiteRT too works the others out."""

    name: str
    dtype: np.dtype[Any] | None = None  # None for a resource or a list
    shape: tuple[int | None, ...] | None = None
    quantization: Quantization | None = None

    def store(self, y: Tensor, activation: str = "NONE") -> Tensor:
        """A result after its fused activation, in this tensor's type."""
        if activation != "NONE":
            y = self._activated(y, activation)
        if self.dtype is None or y.dtype == self.dtype:
            return y
        if self.quantization is not None and y.dtype == np.float32:
            return self.quantization.quantize(y)
        if y.dtype == np.int64 and self.dtype.kind in "iu":  # ONNX gives all indices and sizes this type
            return y.astype(self.dtype)
        found = values.dtype_name(y.dtype)
        raise InvalidModel(f"it computes {found}, but its output {self.name!r} is {values.dtype_name(self.dtype)}")

    def _activated(self, y: Tensor, activation: str) -> Tensor:
        if activation not in _BOUNDS:
            raise Unsupported(f"it has the fused activation {activation}, which LiteRT's kernels ignore or reject")
        low, high = _BOUNDS[activation]
        if self.quantization is not None and self.quantization.saturates_within(low, high):
            return y
        return op.Relu(y) if activation == "RELU" else op.Clip(y, low, high)


@dataclass(eq=False)
class Operation(Node):
    operands: Sequence[Slot | None] = ()
    results: Sequence[Slot] = ()


class TFLiteDriver(DataflowDriver):
    format = "tflite"
    rules = RULES

    def run(self, program: Program, arguments: Mapping[str, Value], wanted: Sequence[str]) -> list[Value]:
        results = super().run(program, arguments, wanted)
        if self.errors:
            for node in program.schedule(wanted, arguments):
                self._look_for_unknown_ops(node)
        return results

    def _look_for_unknown_ops(self, outer: Node) -> None:
        """A branch or loop whose inputs were refused is not imported, but what it lacks belongs in the same report."""
        for program in flattened(outer.attributes.values()):
            for node in program.nodes if isinstance(program, Program) else ():
                if node.op not in self.rules and not node.op.startswith(FLEX):
                    self.fail(self.unknown(node.op, node.name))
                self._look_for_unknown_ops(node)

    def rule_for(self, node: Node) -> Rule:
        if node.op.startswith(FLEX) and node.op not in self.rules:
            return self.rules["_FLEX"]
        return super().rule_for(node)

    def apply(self, node: Node, rule: Rule, inputs: list[Value], keywords: dict[str, object]) -> list[Value]:
        assert isinstance(node, Operation)
        if not _works_on_stored(node):
            inputs = list(map(_with_quantization, inputs, node.operands))
        results = self.invoke(rule, inputs, keywords)
        if len(results) < len(node.results):
            raise InvalidModel(f"it gives {len(results)} results, but has {len(node.results)} outputs")

        activation = "NONE"
        if "fused_activation_function" not in rule.keywords:
            activation = str(node.attributes.get("fused_activation_function", activation))
        stored = []
        for slot, result in zip(node.results, results):
            stored.append(slot.store(result, activation) if isinstance(result, Tensor) else result)
            activation = "NONE"  # it is for the first output alone
        return stored

    def unwrap(self, value: Value, wanted: type) -> Value:
        if not isinstance(value, Quantized):
            return value
        # Some converters give shapes and indices a scale too. The rules that take biases ask for them as they are.
        return value.stored if value.stored.dtype.itemsize > 2 else value.real()


def _works_on_stored(node: Operation) -> bool:
    if node.op in _MOVES:
        return all(_is_uniform(slot) for slot in node.operands) and not _is_real(node.results[0])
    return node.op in _ON_STORED or node.op.startswith(FLEX)


def _is_uniform(slot: Slot | None) -> bool:
    return slot is None or slot.quantization is None or slot.quantization.axis is None


def _is_real(slot: Slot) -> bool:
    return slot.dtype is not None and values.is_float(slot.dtype)


def _with_quantization(value: Value, slot: Slot | None) -> Value:
    if slot is None or slot.quantization is None or not isinstance(value, Tensor):
        return value
    return Quantized(value, slot.quantization)
