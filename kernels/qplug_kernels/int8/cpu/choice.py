"""Which product can run here. The operators are private, so each is tried against exact sums at first use."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.cpu_support import cpu_obstacle
from qplug_kernels.int8.cpu.products import PlainMatrix, Product, pack
from qplug_kernels.int8.geometry import ConvGeometry
from qplug_kernels.int8.weights import MAX_CODE

_LINEAR_OPERATORS = ("onednn::qlinear_prepack", "onednn::qlinear_pointwise", "mkldnn::_nbytes")
_CONV_OPERATORS = ("onednn::qconv_prepack", "onednn::qconv_pointwise", "mkldnn::_nbytes")
_MAX_7_BIT = 63
_TRIAL_GEOMETRY = ConvGeometry((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))


def obstacle(convolution: bool = False) -> str | None:
    """Why linear layers, or convolutions, must run on the reference."""
    operators = _CONV_OPERATORS if convolution else _LINEAR_OPERATORS
    if reason := cpu_obstacle(operators):
        return reason
    return None if _packed_is_right(convolution, _MAX_7_BIT) else f"{operators[1]} failed its check"


def sums_are_exact(convolution: bool = False) -> bool:
    """Whether packed weights may have all 8 bits. The processor's flags would miss ONEDNN_MAX_CPU_ISA."""
    return _packed_is_right(convolution, MAX_CODE)


def reads_plain_matrices() -> bool:
    """`torch._int_mm` goes to oneDNN only with AVX-512 VNNI, and is otherwise a slow loop."""
    quick = torch.backends.mkldnn.enabled and torch.cpu.get_capabilities().get("avx512_vnni", False)
    return bool(quick) and cpu_obstacle(["aten::_int_mm"]) is None and _plain_is_right()


@functools.cache
def _plain_is_right() -> bool:
    return _is_right(PlainMatrix, False, MAX_CODE)


@functools.cache
def _packed_is_right(convolution: bool, largest: int) -> bool:
    geometry = _TRIAL_GEOMETRY if convolution else None
    return _is_right(functools.partial(pack, geometry=geometry), convolution, largest)


def _is_right(build: Callable[[Tensor, Tensor], Product], convolution: bool, largest: int) -> bool:
    """Tries random values beside the worst case. The scales are powers of two, so nothing is rounded."""
    generator = torch.Generator().manual_seed(0)

    def draw(limit: int, *shape: int) -> Tensor:
        return torch.randint(-limit, limit + 1, shape, generator=generator, dtype=torch.int8, device="cpu")

    channels, taps = (32, 9) if convolution else (256, 1)
    matrix = draw(largest, 64, taps * channels)
    matrix[0], matrix[1] = largest, max(-largest - 1, -MAX_CODE)
    scale, bias = draw(1, 64).float().exp2(), draw(9, 64).float()
    # oneDNN has other kernels for one row than for many.
    for shape in [(1, 1, 1), (2, 6, 6)] if convolution else [(1,), (64,)]:
        codes = draw(MAX_CODE, *shape, channels)
        codes[0] = MAX_CODE
        try:
            output = build(matrix, scale)(codes, 0.5, bias)
        except RuntimeError:
            return False
        if not torch.equal(output.double(), _exact_sums(codes, matrix) * 0.5 * scale + bias):
            return False
    return True


def _exact_sums(codes: Tensor, matrix: Tensor) -> Tensor:
    if codes.ndim == 2:
        return codes.double() @ matrix.double().T
    filters = matrix.double().unflatten(1, (3, 3, -1))
    return functional.conv2d(codes.double().movedim(3, 1), filters.movedim(3, 1), padding=1).movedim(1, 3)
