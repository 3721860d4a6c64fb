"""Replays a model's calls from CUDA graphs."""

from qplug.graphs.forward import GraphedForward as GraphedForward  # Old pickles hold this name.
