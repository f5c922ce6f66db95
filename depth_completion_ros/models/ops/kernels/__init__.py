"""Numba and Triton kernels."""
