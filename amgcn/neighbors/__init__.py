"""Exact and approximate k-nearest-neighbour search."""
