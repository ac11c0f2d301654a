"""Compares a converted model with the reference, subgraph by subgraph and end to end."""
