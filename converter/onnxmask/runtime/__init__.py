"""The interface to onnxruntime: sessions, errors, and the kernels of each execution provider."""
