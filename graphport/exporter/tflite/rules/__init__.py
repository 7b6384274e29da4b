"""From standard ops to LiteRT's, by family. Each op arrives in its plain form, and within its kernel's limits."""
