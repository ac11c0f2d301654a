"""Unique, of elements and of slices."""
