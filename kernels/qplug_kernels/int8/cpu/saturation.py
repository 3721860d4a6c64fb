"""Exact products on processors without VNNI.

There oneDNN shifts the codes to unsigned bytes, multiplies them with two neighbouring weights at a time, and
adds each two products in 16 bits, where the sum saturates silently. So either the weights or the codes are
split into parts that cannot reach that limit. Any two neighbours in a row may meet, since oneDNN also cuts
rows into blocks of odd lengths.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.int8.cpu.products import PackedMatrix, pack
from qplug_kernels.int8.geometry import ConvGeometry
from qplug_kernels.int8.packing import row_blocks

_MAX_SUM = 2**15 - 1
# Two weights that add up to no more than this are safe beside any bytes.
_MAX_PAIR = _MAX_SUM // 255
# Codes within this bound are safe beside any weights.
_MAX_HALF = 64
# With a greater share of its weights clipped, a layer is quicker with a second product.
_MAX_CLIPPED_SHARE = 0.03


class SplitWeights:
    """Packs a matrix with its few large pairs clipped, and multiplies by their excess as a sparse matrix."""

    def __init__(self, matrix: Tensor, scale: Tensor) -> None:
        clipped = clip_pairs(matrix)
        rows, columns = (matrix != clipped).nonzero(as_tuple=True)
        self._product, self._scale = PackedMatrix(clipped, scale), scale
        self._excess = matrix[rows, columns] - clipped[rows, columns]
        self._columns = columns.to(torch.uint16)
        self._starts = functional.pad(rows.bincount(minlength=len(matrix)).cumsum(0), (1, 0)).int()
        sparse = (self._excess, self._columns, self._starts)
        self.nbytes = self._product.nbytes + sum(part.nbytes for part in sparse)

    def __call__(self, codes: Tensor, step: float, bias: Tensor | None) -> Tensor:
        # With the input's features as the table and an output's excess as a bag, this is several times as
        # fast as torch's product of a CSR matrix.
        sums = functional.embedding_bag(
            self._columns.int(),
            codes.T.contiguous().float(),
            self._starts,
            mode="sum",
            per_sample_weights=self._excess.float(),
            include_last_offset=True,
        )
        return self._product(codes, step, bias).addcmul_(sums.T, self._scale, value=step)

    def matrix(self) -> Tensor:
        rows = torch.repeat_interleave(self._starts.diff().long())
        return self._product.matrix().index_put_((rows, self._columns.long()), self._excess, accumulate=True)


class SplitCodes:
    """Packs the weights whole, and multiplies by two parts of the codes unless their range is narrow enough.

    After a ReLU it always is, and after a SiLU or a GELU it often is.
    """

    def __init__(self, matrix: Tensor, scale: Tensor, geometry: ConvGeometry | None) -> None:
        self._product = pack(matrix, scale, geometry)
        padded = (functional.pad(matrix[rows].short(), (0, 1)) for rows in _blocks(matrix))
        largest_pair = max(int((block[:, 1:] + block[:, :-1]).abs().max()) for block in padded)
        self._max_byte = _MAX_SUM // max(largest_pair, _MAX_PAIR)

    @property
    def nbytes(self) -> int:
        return self._product.nbytes

    def __call__(self, codes: Tensor, step: float, bias: Tensor | None) -> Tensor:
        least, most = map(int, codes.aminmax())
        # With a zero point of 0, oneDNN would want the weights in another layout. Padding is a code of 0.
        zero_point = max(-least, 1)
        if max(most, 0) + zero_point <= self._max_byte:
            return self._product(codes, step, bias, zero_point)
        inner = codes.clamp(-_MAX_HALF, _MAX_HALF)
        first, second = self._product(torch.cat([inner, codes - inner]), step, None, _MAX_HALF).chunk(2)
        output = first + second
        return output if bias is None else output.add_(bias)

    def matrix(self) -> Tensor:
        return self._product.matrix()


def split(matrix: Tensor, scale: Tensor, geometry: ConvGeometry | None) -> SplitWeights | SplitCodes:
    """Return the quicker of the two products for these int8 weights [N, taps * C]."""
    if geometry is None:
        # Every sixteenth row tells the share well enough.
        sample = matrix[::16]
        if (clip_pairs(sample) != sample).sum() <= _MAX_CLIPPED_SHARE * sample.numel():
            return SplitWeights(matrix, scale)
    return SplitCodes(matrix, scale, geometry)


def clip_pairs(matrix: Tensor) -> Tensor:
    """Return int8 [N, K] in which the larger of two neighbours is shrunk until their sum is safe."""
    clipped = matrix.clone(memory_format=torch.contiguous_format)
    for rows in _blocks(matrix):
        for start in (0, 1):
            left, right = clipped[rows, start:-1:2], clipped[rows, start + 1 :: 2]
            sums = left.short() + right
            excess = (sums - sums.clamp(-_MAX_PAIR, _MAX_PAIR)).char()
            of_left = excess * (left.abs() > right.abs())
            left -= of_left
            right -= excess - of_left
    return clipped


def _blocks(matrix: Tensor) -> list[slice]:
    return list(row_blocks(len(matrix), matrix.shape[1], matrix.device))
