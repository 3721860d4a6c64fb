"""The gated feed-forward half of a layer."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from qplug_fusion.language.parts import Residual, Unsupported
from qplug_fusion.language.projections import Reading, Writing
from qplug_kernels.decoder.rows import VECTOR
from qplug_kernels.decoder.terms import RmsNorm

# The kernels' name for each class of activation.
GATES = {"SiLUActivation": "silu", "SiLU": "silu", "GELUTanh": "gelu_tanh", "GELUActivation": "gelu"}


class GatedMlp:
    """`inputs` are the layers of the gates and of the values, or one layer that has them side by side."""

    def __init__(
        self, norm: RmsNorm, inputs: Sequence[nn.Linear], activation: nn.Module, output: Writing
    ) -> None:
        if output.layer.in_features % VECTOR:
            raise Unsupported(f"{VECTOR} does not divide the width of its feed-forward layers")
        self._inputs, self._output = Reading(norm, inputs, GATES[type(activation).__name__]), output
        self.layers = [*inputs, output.layer]

    def branch(self, residual: Residual) -> tuple[Tensor, Tensor]:
        """Give the whole residual, and an output that has not joined it."""
        x, (gated,) = self._inputs(residual)
        return x, self._output.project(gated)

    def __call__(self, residual: Residual) -> Residual:
        x, (gated,) = self._inputs(residual)
        return self._output(gated, x)
