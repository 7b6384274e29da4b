"""The rules for the functions that a model applies between its layers."""
