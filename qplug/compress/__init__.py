"""Compress a model layer by layer, and save and load the result."""
