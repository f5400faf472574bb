"""Numba kernels that work in place on flat vectors. Tests hold each to its autograd definition."""
