"""Generates input sets for a model, and tracks which mask values they have covered."""
