"""The built-in passes, in the order in which they run, and the handling of functions and opsets around them."""

from onnxmask.passes import constant_fills, static_shapes, unpadding
from onnxmask.rewriter.registry import PASSES, set_order

__all__ = ["PASSES", "PASS_ORDER"]

PASS_ORDER = [static_shapes.make_shapes_static, constant_fills.compute_constant_fills, unpadding.unpad_tokens]
set_order(PASSES, PASS_ORDER)
