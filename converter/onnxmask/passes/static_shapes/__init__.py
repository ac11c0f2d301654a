"""The `pad_to` pass, which gives data-dependent axes a static size.

A *selection* is a node whose output size depends on the data, such as NonZero. A *row* is one slice along such an axis,
and the *count* is the number of rows in the source model. The pass replaces the axis with a `PaddedAxis`: a static
number of *padded rows*, and a bool vector that marks the valid ones.
"""

from onnxmask.passes.static_shapes.rewrite import find_unpaddable_selection, make_shapes_static

__all__ = ["find_unpaddable_selection", "make_shapes_static"]
