"""RMSNorm and the gate as kernels of their own. Rows are 16-bit, aligned, and a multiple of 8 long."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

from qplug_kernels.decoder.terms import RmsNorm
from qplug_kernels.runtime import ELEMENT_TYPES, KernelSpec, Launch, PlanCache, load_kernel
from qplug_kernels.runtime.params import (
    address_of,
    ceil_div,
    floats,
    integers,
    next_power_of_two,
    pointers,
    structure,
)

SOURCES = Path(__file__).with_name("cuda")
VECTOR = 8
_THREADS = 256

_NormParams = structure(
    "NormParams",
    pointers("input addend weight sum output"),
    floats("epsilon weight_offset"),
    integers("features"),
)
_GateParams = structure("GateParams", pointers("gates values output"), integers("features stride"))
_launches: PlanCache[Launch] = PlanCache()


def _norm_threads(features: int) -> int:
    return min(_THREADS, max(32, next_power_of_two(features // VECTOR)))


def norm_spec(dtype: torch.dtype, features: int, addend: bool) -> KernelSpec:
    threads = _norm_threads(features)
    sizes = {"BLOCK_THREADS": threads, "VECTORS": ceil_div(features, VECTOR * threads), "ADDEND": addend}
    return KernelSpec(
        SOURCES / "rms_norm.cu", "rms_norm", (("ELEMENT", ELEMENT_TYPES[dtype]), *sizes.items())
    )


def gate_spec(dtype: torch.dtype, gate: str) -> KernelSpec:
    element = ELEMENT_TYPES[dtype]
    return KernelSpec.of(
        SOURCES / "gate.cu", "gate", ELEMENT=element, GATE=gate.upper(), BLOCK_THREADS=_THREADS
    )


def rms_norm(x: Tensor, norm: RmsNorm, addend: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`x + addend` and its norm, all contiguous [..., features]."""
    features = x.shape[-1]
    key = ("norm", x.shape, x.dtype, x.device, addend is None)
    if (launch := _launches.plans.get(key)) is None:
        kernel = load_kernel(norm_spec(x.dtype, features, addend is not None), x.device, shares=True)
        rows = x.numel() // features
        launch = _launches.add(key, Launch(kernel, _NormParams, rows, _norm_threads(features), overlap=True))
    total, output, params = x if addend is None else torch.empty_like(x), torch.empty_like(x), launch.params
    params.input, params.addend, params.weight = x.data_ptr(), address_of(addend), norm.weight.data_ptr()
    params.sum, params.output = total.data_ptr(), output.data_ptr()
    params.epsilon, params.weight_offset, params.features = norm.epsilon, norm.offset, features
    launch()
    return total, output


def apply_gate(gates: Tensor, values: Tensor, gate: str) -> Tensor:
    """`gate(gates) * values` for [batch, tokens, features]: contiguous, or the halves of such a tensor."""
    features = gates.shape[-1]
    key = (gate, gates.shape, gates.dtype, gates.device)
    if (launch := _launches.plans.get(key)) is None:
        kernel = load_kernel(gate_spec(gates.dtype, gate), gates.device, shares=True)
        grid = (gates.numel() // features, ceil_div(features, VECTOR * _THREADS), 1)
        launch = _launches.add(key, Launch(kernel, _GateParams, grid, _THREADS, overlap=True))
    output, params = gates.new_empty(gates.shape), launch.params
    params.gates, params.values, params.output = gates.data_ptr(), values.data_ptr(), output.data_ptr()
    params.features, params.stride = features, row_stride(gates)
    launch()
    return output


def row_stride(x: Tensor) -> int:
    """Of [batch, tokens, features] with evenly spaced rows. A dimension of one may claim any stride."""
    return x.stride(0 if x.shape[1] == 1 else 1)
