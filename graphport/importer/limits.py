"""How much work a file may ask of any importer."""

DEEPEST = 48  # calls, branches, loops and models inside one another


def most_steps(stored: int) -> int:
    """For a file of so many nodes. Functions that each call the next one twice describe a huge graph in a few bytes."""
    return 200_000 + 50 * stored
