"""Rules that replace several nodes by the one op that onnxruntime runs faster. Only `affine` changes weights."""
