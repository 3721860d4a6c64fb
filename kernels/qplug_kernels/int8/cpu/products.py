"""torch's integer products for a CPU, all of which run on oneDNN, behind one interface.

With AVX-512 VNNI, linear layers and plain 1x1 convolutions run on `aten::_int_mm`, which reads the stored
tensor. Others run on `onednn::qlinear_pointwise` and `onednn::qconv_pointwise`, which need packed copies.
"""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.int8.geometry import ConvGeometry

# oneDNN's quick kernels for packed weights take unsigned inputs.
_ZERO_POINT = 128
# The output's scale, zero point and dtype, and no activation.
_FLOAT_OUTPUT = (1.0, 0, torch.float32, "none", (), "")


class Product(Protocol):
    """Holds int8 weights [N, taps * C] and their scales [N]."""

    @property
    def nbytes(self) -> int: ...

    def __call__(self, codes: Tensor, step: float, bias: Tensor | None, /) -> Tensor:
        """`sums * step * scale + bias` as float32 [..., N], for int8 codes [M, C] or [B, H, W, C]."""

    def matrix(self) -> Tensor:
        """Give the weights back, bit for bit."""


class PlainMatrix:
    """Reads a row-major matrix as it is, and has the least fixed cost. Its columns may end in padding."""

    def __init__(self, matrix: Tensor, scale: Tensor) -> None:
        self._matrix, self._scale, self._features = matrix, scale, matrix.shape[1]
        # torch takes a transposed column for a row, and oneDNN then gets a stride that is too short.
        self._transposed = matrix.T if self._features > 1 else matrix.view(-1)[None]
        self.nbytes = matrix.nbytes

    def __call__(self, codes: Tensor, step: float, bias: Tensor | None) -> Tensor:
        if codes.ndim > 2:
            return self(codes.flatten(0, -2), step, bias).view(*codes.shape[:-1], -1)
        if missing := self._features - codes.shape[1]:
            codes = functional.pad(codes, (0, missing))
        sums = _to_float(torch._int_mm(codes, self._transposed))
        if bias is not None:
            return torch.addcmul(bias, sums, self._scale, value=step, out=sums)
        return sums.mul_(self._scale if step == 1 else self._scale * step)

    def channels_first(self, codes: Tensor, factor: Tensor | float, bias: Tensor | None) -> Tensor:
        """From codes [B, C, pixels] and factors [B, 1] to float32 [B, N, pixels], transposing nothing."""
        if missing := self._features - codes.shape[1]:
            codes = functional.pad(codes, (0, 0, 0, missing))
        sums = codes.new_empty((len(codes), len(self._matrix), codes.shape[2]), dtype=torch.int32)
        for image, into in zip(codes, sums, strict=True):
            torch._int_mm(self._matrix, image, out=into)
        output = _to_float(sums).mul_((self._scale / factor)[..., None])
        return output if bias is None else output.add_(bias[:, None])

    def matrix(self) -> Tensor:
        return self._matrix


class PackedMatrix:
    """Holds a matrix in oneDNN's own layout."""

    def __init__(self, matrix: Tensor, scale: Tensor) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(matrix.contiguous(), None)
        self._multiply = torch.ops.onednn.qlinear_pointwise.default
        self._weights = (self._packed, scale, scale.new_zeros(1, dtype=torch.int64))
        self.nbytes: int = torch.ops.mkldnn._nbytes(self._packed)

    def __call__(
        self, codes: Tensor, step: float, bias: Tensor | None, zero_point: int = _ZERO_POINT
    ) -> Tensor:
        output: Tensor = self._multiply(
            _to_unsigned(codes, zero_point), step, zero_point, *self._weights, bias, *_FLOAT_OUTPUT
        )
        return output

    def matrix(self) -> Tensor:
        matrix: Tensor = self._packed.to_dense().T
        return matrix


class PackedFilters:
    """Holds a convolution's weights in oneDNN's own layout.

    The best layout depends on the input's shape, and oneDNN converts any other on every call. So the weights
    are packed anew for a shape that comes twice in a row.
    """

    def __init__(self, matrix: Tensor, scale: Tensor, geometry: ConvGeometry) -> None:
        (top, left), (bottom, right) = geometry.padding_before, geometry.padding_after
        # oneDNN's own padding beside a zero point gives wrong sums for some narrow images, or crashes.
        self._padding = (0, 0, left, right, top, bottom)
        # Its threads race in a strided 1x1 convolution, so that is given only the pixels which it reads.
        is_1x1 = geometry.kernel_size == (1, 1)
        self._sampling, stride = (geometry.stride, (1, 1)) if is_1x1 else ((1, 1), geometry.stride)
        # With VNNI or AMX, one column of output goes wrong under a stride along either axis, and can corrupt
        # memory. The image is widened for two.
        self._least_width = geometry.span(1) + stride[1] if max(stride) > 1 else 0
        self._geometry = (stride, (0, 0), geometry.dilation, 1)
        self._scale, self._zero_point = scale, scale.new_zeros(1, dtype=torch.int64)
        self._convolve = torch.ops.onednn.qconv_pointwise.default
        self._last_shape: torch.Size | None = None
        self._pack(matrix.unflatten(1, (*geometry.kernel_size, -1)).movedim(3, 1), None)

    def _pack(self, filters: Tensor, shape: torch.Size | None) -> None:
        self._packed = torch.ops.onednn.qconv_prepack(
            filters.contiguous(), self._scale, 1.0, _ZERO_POINT, *self._geometry, shape
        )
        self._packed_shape = shape

    @property
    def nbytes(self) -> int:
        return int(torch.ops.mkldnn._nbytes(self._packed))

    def __call__(
        self, codes: Tensor, step: float, bias: Tensor | None, zero_point: int = _ZERO_POINT
    ) -> Tensor:
        if any(self._padding):
            codes = functional.pad(codes, self._padding)
        if self._sampling != (1, 1):
            codes = codes[:, :: self._sampling[0], :: self._sampling[1]]
        if (missing := self._least_width - codes.shape[2]) > 0:
            widened = functional.pad(codes, (0, 0, 0, missing))
            return self._convolve_codes(widened, step, bias, zero_point)[:, :, :1].contiguous()
        return self._convolve_codes(codes, step, bias, zero_point)

    def _convolve_codes(self, codes: Tensor, step: float, bias: Tensor | None, zero_point: int) -> Tensor:
        images = _to_unsigned(codes, zero_point).permute(0, 3, 1, 2)
        if self._packed_shape != images.shape == self._last_shape:
            self._pack(self._packed.to_dense(), images.shape)
        self._last_shape = images.shape
        weights = (self._packed, self._scale, self._zero_point, bias)
        output: Tensor = self._convolve(images, step, zero_point, *weights, *self._geometry, *_FLOAT_OUTPUT)
        return output.permute(0, 2, 3, 1)

    def matrix(self) -> Tensor:
        filters: Tensor = self._packed.to_dense()
        return filters.movedim(1, 3).flatten(1)


def pack(matrix: Tensor, scale: Tensor, geometry: ConvGeometry | None) -> PackedMatrix | PackedFilters:
    return PackedMatrix(matrix, scale) if geometry is None else PackedFilters(matrix, scale, geometry)


def _to_unsigned(codes: Tensor, zero_point: int) -> Tensor:
    """The sum wraps around, which is right for negative codes."""
    return codes.view(torch.uint8) + zero_point


def _to_float(sums: Tensor) -> Tensor:
    """In place, since touching a new large tensor costs more than the conversion."""
    return sums.view(torch.float32).copy_(sums)
