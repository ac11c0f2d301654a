"""Rules that replace exporters' idioms with onnxmask operators, in the simplify and fuse phases."""
