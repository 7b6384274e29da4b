"""Finds the rank of an input that a model leaves open, where its ops accept only one: by trying each in turn."""

from collections.abc import Callable

from graphport.errors import GraphportError, InvalidModel
from graphport.importer.driver import Failed
from graphport.importer.tensorflow.driver import Importer

MOST_INPUTS = 4  # each costs up to two imports more

_HIGHEST = 6  # a model that accepts this rank may accept any higher one


class Misfit(Exception):
    """A node cannot take the tensors that it was given."""


class Trial(Importer):
    """An import that gives up at the first such node."""

    def fail(self, error: GraphportError) -> Failed:
        if self.is_loaded and isinstance(error, InvalidModel):
            raise Misfit
        return super().fail(error)


def only_rank(is_accepted: Callable[[int], bool]) -> int | None:
    found = None
    for rank in range(_HIGHEST + 1):
        if is_accepted(rank):
            if found is not None or rank == _HIGHEST:
                return None
            found = rank
    return found
