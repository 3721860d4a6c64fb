"""The `int4` backend: symmetric 4-bit weights in groups, and 16-bit activations."""
