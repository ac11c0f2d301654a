"""Rules that convert foreign operators and repair invalid or unreliable nodes."""
