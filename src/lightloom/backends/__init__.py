"""Kernels and their tables: Numba on the CPU, Triton on CUDA, PyTorch operations elsewhere."""
