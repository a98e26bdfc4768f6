"""Errors, logging, atomic files, the disk cache, memory limits and distributed execution."""
