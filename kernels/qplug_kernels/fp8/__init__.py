"""FP8 linear layers: a kernel that quantizes the activations, ahead of `torch._scaled_mm`."""
