"""Reproduction of the paper: the jobs of each target, and its tables and figures."""
