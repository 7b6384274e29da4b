"""Fine-tuning: `Trainer` takes one step at a time, and `fit` runs it over a data set.

An `Objective` holds the graphs that give gradients, a `State` the weights and moments, and `updates` leads from one
state to the next.
"""

from graphport.training.fit import fit
from graphport.training.history import Epoch
from graphport.training.trainer import Trainer

__all__ = ["Epoch", "Trainer", "fit"]
