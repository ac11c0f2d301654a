"""Static analyses of a graph: shape inference, axis maps, dataflow, and the structure of attention and masks."""
