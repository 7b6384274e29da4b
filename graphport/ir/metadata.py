"""The keys under which a model carries facts about itself."""

PREPARATION = "graphport.preparation"  # how files become its inputs
LABELS = "labels"  # the names of the classes that it scores

COMPRESSION = "compression"  # in the main graph's `meta`, which no file keeps: the mode in which `quantize` made it
