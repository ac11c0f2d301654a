"""Diagnostics: the faults of a source model, and those that remain after conversion."""
