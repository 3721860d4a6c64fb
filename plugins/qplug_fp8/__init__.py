"""The `fp8` backend: E4M3 weights and activations, the strongest peer of `dense` on an H100."""
