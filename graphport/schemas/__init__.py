"""What ops mean: graphport's own, each declared once, and TensorFlow's. Importing this registers the own ops."""

from graphport.schemas import nd4j

__all__ = ["nd4j"]
