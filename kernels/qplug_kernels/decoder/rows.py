"""RMSNorm and the gate as kernels of their own. Rows are 16-bit, aligned, and a multiple of 8 long."""

from __future__ import annotations

import functools
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qplug_kernels.decoder.terms import Pending, RmsNorm
from qplug_kernels.runtime import ELEMENT_TYPES, KernelSpec, device_info
from qplug_kernels.runtime.overlapped import launch_overlapped, one_block_each, with_addresses
from qplug_kernels.runtime.params import ceil_div, floats, integers, next_power_of_two, pointers, structure

SOURCES = Path(__file__).with_name("cuda")
VECTOR = 8
_THREADS = 256
# Up to this many rows go on to a product that has one block for each multiprocessor.
_FEW_ROWS = 8

_NORMS = ("after", "first_norm", "second_norm")
_Norm = structure("Norm", pointers("weight"), floats("epsilon offset"))
PendingField = structure(
    "Pending", [(name, _Norm) for name in _NORMS], pointers("first second gain sum"), floats("addend_gain")
)
_NormParams = structure(
    "NormParams",
    [("norm", _Norm), ("pending", PendingField)],
    pointers("input output"),
    integers("features rows"),
)
_GateParams = structure("GateParams", pointers("gates values output"), integers("features stride"))
_NOTHING = Pending(())


def _norm_threads(features: int) -> int:
    return min(_THREADS, max(32, next_power_of_two(features // VECTOR)))


class PendingKind(NamedTuple):
    """What a kernel must know of a `Pending` when it is compiled."""

    addends: int
    has_after: bool = False
    gain: torch.dtype = torch.float32

    @classmethod
    def of(cls, pending: Pending) -> PendingKind:
        gain = torch.float32 if pending.gain is None else pending.gain.dtype
        return cls(len(pending.addends), pending.after is not None, gain)

    def macros(self, features: int, threads: int) -> dict[str, str | int]:
        """Those of `residual.cuh`, but for its `ELEMENT`."""
        sizes = {"BLOCK_THREADS": threads, "VECTORS": ceil_div(features, VECTOR * threads)}
        return {"ADDENDS": self.addends, "AFTER": self.has_after, "GAIN": ELEMENT_TYPES[self.gain], **sizes}


def pending_field(pending: Pending, total: Tensor) -> Any:
    """Give a kernel what is pending, and the tensor that is to hold the new residual."""
    first, second, *_ = (*pending.addends, None, None)
    norms = {
        name: RmsNorm.fields(each) for name, each in zip_longest(_NORMS, (pending.after, *pending.norms))
    }
    tensors = with_addresses({"first": first, "second": second, "gain": pending.gain, "sum": total})
    return PendingField(**norms, **tensors, addend_gain=pending.addend_gain)


@functools.cache
def norm_spec(dtype: torch.dtype, features: int, kind: PendingKind) -> KernelSpec:
    macros = {"ELEMENT": ELEMENT_TYPES[dtype]} | kind.macros(features, _norm_threads(features))
    return KernelSpec(SOURCES / "rms_norm.cu", "rms_norm", tuple(macros.items()))


@functools.cache
def gate_spec(dtype: torch.dtype, gate: str) -> KernelSpec:
    element = ELEMENT_TYPES[dtype]
    return KernelSpec.of(
        SOURCES / "gate.cu", "gate", ELEMENT=element, GATE=gate.upper(), BLOCK_THREADS=_THREADS
    )


def rms_norm(x: Tensor, norm: RmsNorm, pending: Pending | None = None) -> tuple[Tensor, Tensor]:
    """Give `x` once it has taken in what is pending, and the norm of that. All are contiguous [..., K]."""
    total, output = torch.empty_like(x) if pending else x, torch.empty_like(x)
    features, pending = x.shape[-1], pending or _NOTHING
    count = x.numel() // features
    blocks, shared_bytes = (
        one_block_each(count, 0, device_info(x.device)) if count <= _FEW_ROWS else (count, 0)
    )
    launch_overlapped(
        norm_spec(x.dtype, features, PendingKind.of(pending)),
        x.device,
        _NormParams,
        blocks,
        _norm_threads(features),
        shared_bytes,
        norm=RmsNorm.fields(norm),
        pending=pending_field(pending, total),
        input=x,
        output=output,
        features=features,
        rows=count,
    )
    return total, output


def apply_gate(gates: Tensor, values: Tensor, gate: str) -> Tensor:
    """`gate(gates) * values` for [batch, tokens, features]: contiguous, or the halves of such a tensor."""
    features, output = gates.shape[-1], gates.new_empty(gates.shape)
    grid = (gates.numel() // features, ceil_div(features, VECTOR * _THREADS), 1)
    fields = {
        "gates": gates,
        "values": values,
        "output": output,
        "features": features,
        "stride": row_stride(gates),
    }
    launch_overlapped(gate_spec(gates.dtype, gate), gates.device, _GateParams, grid, _THREADS, **fields)
    return output


def row_stride(x: Tensor) -> int:
    """Of [batch, tokens, features] with evenly spaced rows. A dimension of one may claim any stride."""
    return x.stride(0 if x.shape[1] == 1 else 1)
