"""Sparse and dense products, dropout, Adam and neighbour sampling.

Every private torch API that the project uses is in this package.
"""
