"""Compares a converted model with its source.

`inputs` generates the input sets, `reference` computes the expected outputs, and `compare` checks the converted model
against them. Only `verifier`, `bisection` and `inspection` run conversions.
"""
