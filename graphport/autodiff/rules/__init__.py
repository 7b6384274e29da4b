"""Gradient rules by family. Importing this registers them."""

from graphport.autodiff.rules import (
    convolution,
    elementwise,
    indexing,
    linear,
    movement,
    normalisation,
    pooling,
    reductions,
)

__all__ = ["convolution", "elementwise", "indexing", "linear", "movement", "normalisation", "pooling", "reductions"]
