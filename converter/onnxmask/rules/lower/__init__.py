"""The lowering of onnxmask operators to standard nodes."""
