"""The general array operations of XLA's instruction set, which StableHLO, TensorFlow and TFLite all embed.

Parameters have the names of the StableHLO specification. Sizes and paddings may be ints or scalar tensors.
"""
