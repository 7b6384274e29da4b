"""The keys of a model's metadata that say what its inputs and outputs mean."""

PREPARATION = "graphport.preparation"  # how files become its inputs
LABELS = "labels"  # the names of the classes that it scores
