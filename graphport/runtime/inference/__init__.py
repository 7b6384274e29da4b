"""Runs forward graphs on graphport's kernels, where that is faster than onnxruntime.

`race` decides when to compile and which of the two to keep. `partition` cuts the graph into segments for each, and a
`segment` records its `rules` on a tape for each shape of its inputs. Numba loads only with the last two.
"""
