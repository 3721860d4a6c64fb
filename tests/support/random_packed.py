"""Random packed weights, drawn directly as codes and scales."""

import dataclasses

import torch

import qplug
from qplug.weight_format import E4M3
from qplug_kernels.weight_only.reference import ReferenceRunner
from qplug_kernels.weight_only.runner import CudaRunner
from qplug_weight_only.packed import PackedWeight

INT4 = [qplug.WeightFormat(range(-8, 8), group) for group in (128, 64, 32)]
# Between them, these have every width, every kind of levels, every kind of scale and every kind of offset.
OTHERS = {
    "int1": qplug.WeightFormat(range(2), 64, minimums=True),
    "int2": qplug.WeightFormat(range(-2, 2), 256, "bf16"),
    "int3": qplug.WeightFormat(range(-4, 4), 128),
    "int4 zero": qplug.WeightFormat(range(-8, 8), 32, zero_point=True),
    "int5 zero": qplug.WeightFormat(range(-16, 16), 16, "fp32", zero_point=True),
    "int7": qplug.WeightFormat(range(-64, 64), 64),
    "int8 row": qplug.WeightFormat(range(-128, 128), None, zero_point=True),
    "e4m3": qplug.WeightFormat(E4M3, 128, "fp32"),
    "NVFP4 divided": dataclasses.replace(qplug.KNOWN_FORMATS["NVFP4"], scales="e4m3_divided"),
    **{
        name: qplug.KNOWN_FORMATS[name]
        for name in [
            "NVFP4",
            "MXFP4",
            "IQ4_NL",
            "IQ4_XS",
            "Q2_K",
            "Q3_K",
            "Q4_K",
            "Q5_K",
            "Q6_K",
        ]
    },
}


def random_codes(outputs, features, format, device):
    """The groups differ in size and in offset, and keep outputs near 1 for inputs near 1."""
    weight = 2 * torch.rand(outputs, features, device=device) - 1
    sizes, offsets = torch.rand(2, outputs, -(-features // 16), device=device).repeat_interleave(16, 2)[
        ..., :features
    ]
    return qplug.round_weight((weight + offsets - 0.5) * (0.2 + 2 * sizes) / features**0.5, format)


def random_weight(outputs, features, format=INT4[0], device="cuda"):
    """`int4`'s group shrinks to fit the features, as its backend's does."""
    if format in INT4:
        format = next(
            each for each in INT4[INT4.index(format) :] if each.group == 32 or features % each.group == 0
        )
    return PackedWeight.of(random_codes(outputs, features, format, device))


def cuda_runner(weight, bias, kernel):
    return CudaRunner(weight.tiles(), ReferenceRunner(weight.dequantize, bias), kernel)
