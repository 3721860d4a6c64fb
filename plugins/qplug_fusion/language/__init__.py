"""Llama and its kin as fused steps over a static cache."""
