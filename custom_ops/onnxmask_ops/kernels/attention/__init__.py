"""Softmax and attention under a mask."""
