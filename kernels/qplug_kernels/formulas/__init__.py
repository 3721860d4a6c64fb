"""Kernels that are written at first use, for the arithmetic that stands between two products."""
