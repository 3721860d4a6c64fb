"""Measures compressed-tensors folders in vLLM."""
