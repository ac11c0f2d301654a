"""Graph traversal, node accessors, and sets of operators and element types. Nothing here needs value info."""
