"""The kernels. Each is compiled by Numba, and accesses onnxruntime only through `native`."""
