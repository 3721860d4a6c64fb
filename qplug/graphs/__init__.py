"""Replays a model's calls from CUDA graphs."""

from qplug.graphs.forward import GraphedForward
from qplug.graphs.handle import graphed

__all__ = ["GraphedForward", "graphed"]
