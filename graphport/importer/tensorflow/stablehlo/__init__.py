"""StableHLO, in which JAX writes a whole function into one XlaCallModule node."""
