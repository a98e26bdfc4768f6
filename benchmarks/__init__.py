"""Benchmarks of speed and accuracy. `python -m benchmarks --help` lists those of speed."""
