"""Kernels that are written at first use, for the runs of tiny operations in a decoding step."""
