"""Which product can run here. The operators are private, so each is tried against exact sums at first use."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.cpu_support import cpu_obstacle
from qplug_kernels.int8.cpu.products import PlainMatrix, Product, pack
from qplug_kernels.int8.cpu.saturation import SplitCodes, SplitWeights, clip_pairs
from qplug_kernels.int8.geometry import ConvGeometry
from qplug_kernels.int8.weights import MAX_CODE
from qplug_kernels.runtime.params import ceil_div

_Builder = Callable[[Tensor, Tensor], Product]

_LINEAR_OPERATORS = ("onednn::qlinear_prepack", "onednn::qlinear_pointwise", "mkldnn::_nbytes")
_CONV_OPERATORS = ("onednn::qconv_prepack", "onednn::qconv_pointwise", "mkldnn::_nbytes")
_THREE_BY_THREE = ConvGeometry((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
# oneDNN's known faults show with many channels, and with outputs that fill no whole vector.
_TRIAL_OUTPUTS = 61
_MAX_TRIAL_CHANNELS = 320
_MAX_TRIAL_FEATURES = 9 * _MAX_TRIAL_CHANNELS
# FP32 rounds the largest sums, and oneDNN may subtract the zero point's share from a sum that is rounded.
_ROUNDING = 4 * torch.finfo(torch.float32).eps


def obstacle(geometry: ConvGeometry | None = None) -> str | None:
    """Say why linear layers, or convolutions of this geometry, must run on the reference."""
    operators = _LINEAR_OPERATORS if geometry is None else _CONV_OPERATORS
    if reason := cpu_obstacle(operators):
        return reason
    is_right = _packed_is_right if sums_are_exact(geometry is not None) else _split_is_right
    return None if is_right(geometry) else f"{operators[1]} failed its check"


def sums_are_exact(convolution: bool = False) -> bool:
    """Say whether oneDNN's sums never saturate. The processor's flags would miss ONEDNN_MAX_CPU_ISA."""
    return _packed_is_right(_THREE_BY_THREE if convolution else None)


def reads_plain_matrices() -> bool:
    """`torch._int_mm` goes to oneDNN only with AVX-512 VNNI, and is otherwise a slow loop."""
    quick = torch.backends.mkldnn.enabled and torch.cpu.get_capabilities().get("avx512_vnni", False)
    return bool(quick) and cpu_obstacle(["aten::_int_mm"]) is None and _plain_is_right()


@functools.cache
def _plain_is_right() -> bool:
    return _is_right(PlainMatrix, None)


@functools.cache
def _packed_is_right(geometry: ConvGeometry | None) -> bool:
    return _is_right(functools.partial(pack, geometry=geometry), geometry)


@functools.cache
def _split_is_right(geometry: ConvGeometry | None) -> bool:
    """Clipped weights pass only if it is neighbours whose products oneDNN adds in 16 bits."""
    build = functools.partial(SplitCodes, geometry=geometry)
    return (
        _is_right(build, geometry)
        and _is_right(build, geometry, clipped=True)
        and (geometry is not None or _is_right(SplitWeights, None))
    )


def _is_right(build: _Builder, geometry: ConvGeometry | None, clipped: bool = False) -> bool:
    """Try random values beside the worst case. The scales are powers of two, so they round nothing."""
    generator = torch.Generator().manual_seed(0)

    def draw(limit: int, *shape: int) -> Tensor:
        return torch.randint(-limit, limit + 1, shape, generator=generator, dtype=torch.int8, device="cpu")

    taps = math.prod(geometry.kernel_size) if geometry else 1
    channels = min(ceil_div(_MAX_TRIAL_FEATURES, taps), _MAX_TRIAL_CHANNELS)
    matrix = draw(MAX_CODE, _TRIAL_OUTPUTS, taps * channels)
    # The weights of other tools reach one further below zero than ours.
    matrix[0], matrix[1] = MAX_CODE, -MAX_CODE - 1
    matrix = clip_pairs(matrix) if clipped else matrix
    scale, bias = draw(1, _TRIAL_OUTPUTS).float().exp2(), draw(9, _TRIAL_OUTPUTS).float()
    try:
        product = build(matrix, scale)
        for shape in _trial_shapes(geometry):
            codes = draw(MAX_CODE, *shape, channels)
            codes[0] = MAX_CODE
            expected = _exact_sums(codes, matrix, geometry) * 0.5 * scale + bias
            tolerance = _ROUNDING * expected.abs().max()
            # A convolution's weights are packed anew for a shape that comes twice.
            errors = ((product(codes, 0.5, bias) - expected).abs().max() for _ in range(2))
            if not all(error <= tolerance for error in errors):
                return False
    except RuntimeError:
        return False
    return True


def _trial_shapes(geometry: ConvGeometry | None) -> Iterator[tuple[int, ...]]:
    """oneDNN has other kernels for one row than for many, and under a stride for narrow images."""
    if geometry is None:
        yield from [(1,), (64,)]
        return

    def side(axis: int, outputs: int) -> int:
        padding = geometry.padding_before[axis] + geometry.padding_after[axis]
        return max(geometry.span(axis) + (outputs - 1) * geometry.stride[axis] - padding, 1)

    narrow = itertools.product([3], [5], [1, 2]) if max(geometry.stride) > 1 else ()
    for images, rows, columns in [(1, 1, 1), (2, 4, 6), *narrow]:
        yield images, side(0, rows), side(1, columns)


def _exact_sums(codes: Tensor, matrix: Tensor, geometry: ConvGeometry | None) -> Tensor:
    if geometry is None:
        return codes.double() @ matrix.double().T
    (top, left), (bottom, right) = geometry.padding_before, geometry.padding_after
    images = functional.pad(codes.double().movedim(3, 1), (left, right, top, bottom))
    filters = matrix.double().unflatten(1, (*geometry.kernel_size, -1)).movedim(3, 1)
    return functional.conv2d(images, filters, None, geometry.stride, 0, geometry.dilation).movedim(1, 3)
