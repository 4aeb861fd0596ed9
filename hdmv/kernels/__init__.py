"""Numba kernels and tiled BLAS, each working on one block."""
