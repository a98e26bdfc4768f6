"""Graphs with several node types, and their reduction to a `Dataset` of the predicted type."""
