"""Rules that replace nodes which the provider cannot run."""
