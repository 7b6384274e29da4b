"""Gradient rules by family. Importing this registers them."""

from graphport.autodiff.rules import (  # noqa: F401
    composite,
    control,
    convolution,
    elementwise,
    indexing,
    linear,
    movement,
    normalization,
    pooling,
    reductions,
    resize,
    sequences,
    signal,
)
