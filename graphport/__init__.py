"""graphport."""
