"""Kernels that conjugate a complex operand, which no test on real numbers would notice."""

import numpy as np
import pytest

from tests.tensorflow_import.oracle import check, tf

Z = np.array([[1 + 2j, 0.5 - 1j], [2 - 1j, 1j]], np.complex64)
G = Z[::-1] * np.complex64(1 + 0.5j)


@pytest.mark.parametrize("name", ["TanhGrad", "SigmoidGrad", "SqrtGrad", "RsqrtGrad", "ReciprocalGrad", "InvGrad"])
def test_gradient_ops(name):
    check(lambda y, g: getattr(tf.raw_ops, name)(y=y, dy=g), Z, G, export=False)


@pytest.mark.parametrize("adjoint", ["adjoint_a", "adjoint_b"])
def test_sparse_products(adjoint):
    given = {"a_indices": np.array([[0, 1], [1, 1]]), "a_shape": np.array([2, 2]), adjoint: True}
    check(lambda v, x: tf.raw_ops.SparseTensorDenseMatMul(a_values=v, b=x, **given), Z[0], G, export=False)
