"""What ops mean: graphport's own, each declared once, and TensorFlow's. Importing this registers the own ops."""

from graphport.schemas import blocks, complex, formatting, layers, lstm, nd4j, special

__all__ = ["blocks", "complex", "formatting", "layers", "lstm", "nd4j", "special"]
