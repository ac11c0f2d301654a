"""Validation and node-building helpers that operators, rules and passes share."""
