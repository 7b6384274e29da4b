"""What ops mean: graphport's own, each declared once, and TensorFlow's. Importing this registers the own ops."""

from graphport.schemas import formatting, layers, nd4j

__all__ = ["formatting", "layers", "nd4j"]
