"""Ini files, and the resolution of settings against the known models and datasets."""
