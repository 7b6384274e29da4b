"""Declarations: graphport's own ops, and the schemas of file formats. Importing this registers the own ops."""

from graphport.maths import blocks, checks, complex, integers, lstm, quantization, special
from graphport.maths.text import numerals
from graphport.schemas import layers, nd4j

__all__ = ["blocks", "checks", "complex", "integers", "layers", "lstm", "nd4j", "numerals", "quantization", "special"]
