"""Pattern matchers and helpers that rules share. This package registers no rules."""
