"""Declarations: graphport's own ops, and the schemas of file formats. Importing this registers the own ops."""

from graphport.maths import blocks, checks, complex, lstm, special
from graphport.schemas import formatting, layers, nd4j

__all__ = ["blocks", "checks", "complex", "formatting", "layers", "lstm", "nd4j", "special"]
