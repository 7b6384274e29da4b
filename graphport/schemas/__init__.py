"""Declarations: graphport's own ops, and the schemas of file formats. Importing this registers the own ops."""

from graphport.maths import blocks, checks, complex, fused_cells, image_files, integers, quantization, special
from graphport.maths.text import binary, numerals, regex
from graphport.schemas import examples, layers, nd4j

__all__ = [
    "binary",
    "blocks",
    "checks",
    "complex",
    "examples",
    "fused_cells",
    "image_files",
    "integers",
    "layers",
    "nd4j",
    "numerals",
    "quantization",
    "regex",
    "special",
]
