"""Runs graphs: onnxruntime segments, with native kernels between them."""
