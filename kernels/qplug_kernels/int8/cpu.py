"""The integer product on x86 processors, through oneDNN.

Without VNNI, oneDNN adds each two products in 16 bits, and the sum saturates silently. Weights within
-64..63 cannot reach that limit, so on those processors the run-time copy gives up its lowest bit.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from qplug_kernels.int8.packing import load_rows
from qplug_kernels.int8.weights import LARGEST_CODE, Int8Weights

# oneDNN's quick kernels take unsigned inputs.
_ZERO_POINT = 128


class _PackedMatrix:
    """An int8 [N, K] in oneDNN's own layout."""

    def __init__(self, matrix: Tensor) -> None:
        self.packed = torch.ops.onednn.qlinear_prepack(matrix.contiguous(), None)
        self.scale = torch.ones(1, dtype=torch.float32, device="cpu")
        self.zero_point = torch.zeros(1, dtype=torch.int64, device="cpu")

    def multiply(self, codes: Tensor) -> Tensor:
        """The sums for int8 [M, K], as float32 [M, N]."""
        shifted = (codes.view(torch.uint8) ^ _ZERO_POINT).contiguous()
        sums: Tensor = torch.ops.onednn.qlinear_pointwise(
            *(shifted, 1.0, _ZERO_POINT),
            *(self.packed, self.scale, self.zero_point),
            *(None, 1.0, 0, torch.float32, "none", [], ""),
        )
        return sums


def is_available() -> bool:
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return has_avx2 and torch.backends.mkldnn.is_available() and _sums_are_exact(-64)


@functools.cache
def _sums_are_exact(weight: int) -> bool:
    """Try the worst case. The processor's flags would miss a limit set through ONEDNN_MAX_CPU_ISA."""
    features = 256
    matrix = _PackedMatrix(torch.full((64, features), weight, dtype=torch.int8, device="cpu"))
    # oneDNN has other kernels for one row than for many.
    inputs = (torch.full((rows, features), LARGEST_CODE, dtype=torch.int8, device="cpu") for rows in (1, 64))
    return all((matrix.multiply(codes) == features * LARGEST_CODE * weight).all() for codes in inputs)


class OneDnnProduct:
    """A `Product` that holds a copy of the weights. With VNNI its sums equal the reference's."""

    def __init__(self, weights: Int8Weights) -> None:
        matrix = load_rows(weights, slice(None))
        self.implementation = "cpu"
        self.offset = None
        if not _sums_are_exact(LARGEST_CODE):
            self.implementation = "cpu (7-bit weights, no VNNI)"
            # Standing in for the lost bit with its mean over the row leaves at most half the squared error
            # that rounding would. That takes the sum of each input row, which a row of ones gives.
            self.offset = (matrix & 1).sum(1, dtype=torch.int32).float() / matrix.shape[1]
            matrix = torch.cat([matrix >> 1, torch.ones_like(matrix[:1])])
        self.matrix = _PackedMatrix(matrix)
        self.extra_bytes: int = torch.ops.mkldnn._nbytes(self.matrix.packed)
        self.extra_bytes += 0 if self.offset is None else self.offset.nbytes

    def __call__(self, codes: Tensor) -> Tensor:
        sums = self.matrix.multiply(codes)
        if self.offset is None:
            return sums
        return (sums[:, -1:] * self.offset).add_(sums[:, :-1], alpha=2)
