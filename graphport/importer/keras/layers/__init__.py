"""The rules for layers, by family."""
