"""Graph-to-graph passes. Each changes the graph that it is given, so callers start from a copy."""
