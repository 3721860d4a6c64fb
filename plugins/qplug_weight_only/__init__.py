"""Backends that round the weights to a `qplug.WeightFormat`, and keep 16-bit activations."""

from qplug_weight_only.backend import WeightOnlyBackend

__all__ = ["WeightOnlyBackend"]
