"""Tensor operators, each with a PyTorch reference and optional kernels."""
