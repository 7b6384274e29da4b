"""Matrix products and Einsum."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor, arange, op, vector, where
from graphport.maths.axes import ranked
from graphport.maths.complex import adjoint
from graphport.maths.reductions import total


@tf_rule("MatMul", "SparseMatMul")
def mat_mul(a: Tensor, b: Tensor, *, op_name: str, transpose_a: bool, transpose_b: bool) -> Tensor:
    a, b = (ranked(x.astype(np.float32) if op_name == "SparseMatMul" else x, 2) for x in (a, b))
    return (a.transpose() if transpose_a else a) @ (b.transpose() if transpose_b else b)


@tf_rule("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_mat_mul(a: Tensor, b: Tensor, *, adj_x: bool, adj_y: bool, Tout: np.dtype[Any] | None = None) -> Tensor:
    if Tout is not None:
        a = a.astype(Tout)
        b = b.astype(Tout)
    return (adjoint(a) if adj_x else a) @ (adjoint(b) if adj_y else b)


@tf_rule("Einsum")
def einsum(inputs: Sequence[Tensor], *, equation: str) -> Tensor:
    operands, _, result = equation.replace(" ", "").partition("->")
    labels = _labels(result)
    if inputs[0].dtype.kind in "iu":
        inputs, terms = zip(*(_presummed(x, term, equation) for x, term in zip(inputs, operands.split(","))))
        operands = ",".join(terms)
    y = op.Einsum(*inputs, equation=f"{operands}->{''.join(dict.fromkeys(labels))}")
    # Unlike ONNX, TensorFlow lets the result repeat a label, which puts the values on a diagonal.
    for i, label in enumerate(labels):
        if label in labels[:i]:
            spanned = y.rank - len({*labels[i:]} - {*labels[:i]}) - i  # by an ellipsis, beyond one axis
            first, axis = (k + spanned * ("..." in labels[:k]) for k in (labels.index(label), i))
            y, at = y.unsqueeze(axis), arange(y.dim(first))
            y = where(at.unsqueeze(range(1, y.rank - first)).eq(at.unsqueeze(range(1, y.rank - axis))), y, 0)
    return y


def _labels(term: str) -> list[str]:
    return re.findall(r"\.\.\.|.", term)


def _presummed(x: Tensor, term: str, equation: str) -> tuple[Tensor, str]:
    """Without the axes that nothing else names, which onnxruntime would sum as doubles."""
    labels = _labels(term)
    lone = [i for i, label in enumerate(labels) if label != "..." and equation.count(label) == 1]
    axes = vector([i - len(labels) * ("..." in labels[:i]) for i in lone])
    kept = "".join(label for i, label in enumerate(labels) if i not in lone)
    return total(x, axes) if lone else x, kept
