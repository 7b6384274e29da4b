"""How each TFLite operator becomes IR, by family. A rule has its operator's inputs, and its options as keywords."""
