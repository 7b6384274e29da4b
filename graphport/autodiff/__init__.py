"""Reverse-mode differentiation: a graph in, a graph with its gradients out."""

from graphport.autodiff import rules  # noqa: F401  (registers them)
from graphport.autodiff.driver import backward
from graphport.autodiff.gradients import differentiable_copy, grad
from graphport.autodiff.paths import differentiable_ops
from graphport.autodiff.weights import parameters

__all__ = ["backward", "differentiable_copy", "differentiable_ops", "grad", "parameters"]
