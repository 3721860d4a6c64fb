"""Grouped products for a block of experts, with the picks left on the GPU."""
