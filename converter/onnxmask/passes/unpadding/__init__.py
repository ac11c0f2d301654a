"""Rewrites a transformer so that it computes only the live tokens of a padded batch."""

from onnxmask.passes.unpadding.search import unpad_tokens

__all__ = ["unpad_tokens"]
