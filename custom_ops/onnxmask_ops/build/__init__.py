"""Builds the shared library: Numba to object files, then one link. Only the package build and the tests use it."""
