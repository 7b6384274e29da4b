"""What string ops compute, with no more than the few string ops that ONNX has."""
