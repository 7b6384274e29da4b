"""Fine-tuning: `Trainer` takes one step at a time, and `fit` runs it over a data set."""

from graphport.training.fit import Epoch, fit
from graphport.training.trainer import Trainer

__all__ = ["Epoch", "Trainer", "fit"]
