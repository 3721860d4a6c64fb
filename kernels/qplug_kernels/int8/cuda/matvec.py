"""Sizes and prepares `matvec.cu`, which streams the weights for the few tokens of a decoding step."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch

from qplug_kernels.decoder.terms import RmsNorm
from qplug_kernels.int8.cuda.norms import Norm
from qplug_kernels.int8.cuda.problem import VECTOR, Problem, RowShare
from qplug_kernels.int8.weights import Int8Weights
from qplug_kernels.runtime import DeviceInfo
from qplug_kernels.runtime.params import address_of, ceil_div, next_power_of_two
from qplug_kernels.weight_only.layout import BAND
from qplug_kernels.weight_only.matvec import MAX_TOKENS, THREADS, Format, Matvec
from qplug_kernels.weight_only.product import KERNEL_DTYPES, Layer, ProductLaunch, Shape, arranged

_SOURCE = Path(__file__).with_name("matvec.cu")
_STEP_FEATURES = 128
# A thread holds its part of a token in registers.
_MAX_VECTORS = 4


def fitting(problem: Problem, device: DeviceInfo) -> Matvec | None:
    """The kernel for a problem, or `None` if it takes a GEMM."""
    is_plain = not (
        problem.sparse or problem.gain or problem.norm == "LAYER_NORM" or problem.features % VECTOR
    )
    has_types = problem.dtype in KERNEL_DTYPES and problem.bias_dtype == problem.dtype
    if not (is_plain and has_types) or problem.tokens > MAX_TOKENS:
        return None
    threads = THREADS // next_power_of_two(problem.tokens)
    share = RowShare(threads, ceil_div(problem.features, VECTOR * threads))
    macros = problem.row_macros(share) | {"ROW_SCALES": True}
    del macros["ELEMENT"]
    format = Format(_SOURCE, "int8_matvec", _STEP_FEATURES, BAND * 128, tuple(macros.items()), value_bytes=1)
    channels = (problem.channels,) * 2 if problem.gate else problem.widths
    shape = Shape(problem.tokens, problem.features, channels, problem.dtype, problem.gate)
    room = device.half_shared_bytes if device.is_hopper else device.shared_bytes
    return Matvec.fitting(format, shape, device, room) if share.vectors <= _MAX_VECTORS else None


def prepare(matvec: Matvec, layers: Sequence[Int8Weights], norm: Norm | None) -> ProductLaunch | None:
    """The launch, unless the layers do not suit one. The gates must come first."""
    own = [Layer(each.out_features, each.values, each.bias, row_scales=each.scale) for each in layers]
    if (ordered := arranged(own, matvec.shape.gate)) is None:
        return None
    product = matvec.prepare(ordered, None if norm is None else RmsNorm(norm.weight, norm.epsilon))
    product.launch.params.input_scale = address_of(layers[0].input_scale)
    # An overlapping launch reads the weights before it waits for the kernel in front of it.
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.current_stream(layers[0].values.device).synchronize()
    return product
