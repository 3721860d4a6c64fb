"""Finds out which of the kernels' gates a block's activation is, by trying it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qplug_kernels.decoder.reference import apply_gate
from qplug_kernels.steps import GATES

# This is gpt-oss's, whose gates and values take turns.
CLAMPED = "clamped"


def _clamped(widened: Tensor) -> Tensor:
    gates, values = widened[..., ::2].clamp(max=7), widened[..., 1::2].clamp(-7, 7)
    return gates * torch.sigmoid(1.702 * gates) * (values + 1)


def _of_halves(gate: str, widened: Tensor) -> Tensor:
    gates, values = widened.chunk(2, -1)
    return apply_gate(gates, values, gate)


_CANDIDATES = {CLAMPED: _clamped} | {gate: functools.partial(_of_halves, gate) for gate in GATES}


def gate_of(activate: Callable[[Tensor], Tensor], width: int) -> str | None:
    """The gate that gives what `activate` does for [rows, width], over FP16's whole range, or `None`.

    Families spell the same few functions in many ways, so no class name would tell.
    """
    noise = torch.randn(
        2, 16384 // width + 1, width, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    probe = noise[0] * (3 * noise[1]).exp()
    try:
        given = activate(probe.clone())
    except RuntimeError:
        # It holds tensors of its own on the GPU.
        return None
    if width % 2 or given.shape != (len(probe), width // 2):
        return None
    return next(
        (gate for gate, function in _CANDIDATES.items() if given.allclose(function(probe), 1e-5, 1e-6)), None
    )
