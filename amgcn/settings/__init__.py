"""Declarations of the ini keys, and the immutable objects that hold their values."""
