"""Float32 kernels for inference, whose weights are laid out once and whose calls are recorded on a tape.

A `Layer` can compute any box of its result, and pulls the boxes that it needs from the layers before it. So a chain of
layers runs a piece at a time while that piece is in the cache. All of this is decided in Python, once for each input
shape, and what remains is a list of native calls for each thread.
"""
