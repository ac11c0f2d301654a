"""onnxruntime's C API, tensors, thread pool and SIMD, as kernels see them. All raw pointers are in this package.

A kernel is a function `(call, element)`. `call` is the handle that the functions here take, and `element` is an
unsigned zero as wide as the tensor's elements. Kernels receive ordinary arrays.
"""
