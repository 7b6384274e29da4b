"""Declarations: graphport's own ops, and the schemas of file formats. Importing this registers the own ops."""

from graphport.maths import blocks, checks, complex, image_files, integers, lstm, quantization, special
from graphport.maths.text import binary, numerals, regex
from graphport.schemas import examples, layers, nd4j

__all__ = [
    "binary",
    "blocks",
    "checks",
    "complex",
    "examples",
    "image_files",
    "integers",
    "layers",
    "lstm",
    "nd4j",
    "numerals",
    "quantization",
    "regex",
    "special",
]
