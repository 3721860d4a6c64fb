"""Symmetric 4-bit weights in groups, times 16-bit activations."""
