"""The built-in formats, and their backends, which entry points name. This imports no torch."""

from __future__ import annotations

import math
from dataclasses import replace

import qplug
from qplug import WeightFormat
from qplug_weight_only.backend import WeightOnlyBackend
from qplug_weight_only.options import GROUPS, IntegerOptions, Nvfp4Options, Options

E2M1 = (-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6)
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

NVFP4 = WeightFormat(E2M1, 16, "e4m3")
# compressed-tensors divides by the number that GGUF and ModelOpt multiply by.
NVFP4_DIVIDED = WeightFormat(E2M1, 16, "e4m3_divided")
MXFP4 = WeightFormat(E2M1, 32, "power_of_two")

# These are llama.cpp's types of the same names.
Q4_0 = WeightFormat(range(-8, 8), 32)
Q4_1 = WeightFormat(range(16), 32, minimums=True)
Q5_0 = WeightFormat(range(-16, 16), 32)
Q5_1 = WeightFormat(range(32), 32, minimums=True)
Q8_0 = WeightFormat(range(-128, 128), 32)
IQ4_NL = WeightFormat(IQ4, 32)
IQ4_XS = WeightFormat(IQ4, 32, "int6")
Q2_K = WeightFormat(range(4), 16, "uint4", minimums=True)
Q3_K = WeightFormat(range(-4, 4), 16, "int6")
Q4_K = WeightFormat(range(16), 32, "uint6", minimums=True)
Q5_K = WeightFormat(range(32), 32, "uint6", minimums=True)
Q6_K = WeightFormat(range(-32, 32), 16, "int8")


def _integers(bits: int) -> WeightOnlyBackend:
    summary = f"{bits}-bit weights in groups, 16-bit activations"
    return WeightOnlyBackend(
        summary, WeightFormat(range(-(2 ** (bits - 1)), 2 ** (bits - 1)), 128), IntegerOptions
    )


def _llama_cpp(name: str, format: WeightFormat, fallback: WeightFormat | None = None) -> WeightOnlyBackend:
    summary = f"llama.cpp's {name}: {format.bits_per_weight(256):.3g} bits a weight, 16-bit activations"
    return WeightOnlyBackend(summary, format, fallback=fallback)


int2, int3, int4, int5, int6, int8_weights = map(_integers, (2, 3, 4, 5, 6, 8))
nvfp4 = WeightOnlyBackend("4-bit floats with an FP8 scale for 16, 16-bit activations", NVFP4, Nvfp4Options)
mxfp4 = WeightOnlyBackend("4-bit floats with a power of two for 32, 16-bit activations", MXFP4)
# A fallback is GGUF's smallest type with blocks of 32 that has at least as many bits.
iq4_nl = _llama_cpp("IQ4_NL", IQ4_NL)
iq4_xs = _llama_cpp("IQ4_XS", IQ4_XS, IQ4_NL)
q2_k = _llama_cpp("Q2_K", Q2_K, IQ4_NL)
q3_k = _llama_cpp("Q3_K", Q3_K, IQ4_NL)
q4_k = _llama_cpp("Q4_K", Q4_K, IQ4_NL)
q5_k = _llama_cpp("Q5_K", Q5_K, Q5_0)
q6_k = _llama_cpp("Q6_K", Q6_K, Q8_0)

BACKENDS = {
    "int2": int2,
    "int3": int3,
    "int4": int4,
    "int5": int5,
    "int6": int6,
    "int8-weights": int8_weights,
    "nvfp4": nvfp4,
    "mxfp4": mxfp4,
    "iq4_nl": iq4_nl,
    "iq4_xs": iq4_xs,
    "q2_k": q2_k,
    "q3_k": q3_k,
    "q4_k": q4_k,
    "q5_k": q5_k,
    "q6_k": q6_k,
}


def variant_of(format: WeightFormat) -> str:
    """The variant that has a format, such as "int4:group=32". Raises `FormatError` if none has."""
    return _holder(format)[0]


def held_by_variant(codes: qplug.Codes) -> tuple[str, qplug.Codes]:
    """A variant for another tool's codes, and the same weights in the format that it gives such a layer.

    Groups that no variant has, or that do not divide the layer's width, are split into smaller ones.
    """
    if codes.group and codes.group not in GROUPS and (group := math.gcd(codes.group, max(GROUPS))) in GROUPS:
        codes = codes.regroup(group)
    variant, backend, options = _holder(codes.format)
    format = backend.format_for(options, features := codes.values.shape[-1])
    if replace(format, group=codes.group) != codes.format:
        raise qplug.FormatError(f"{variant} cannot hold a layer of {features} features")
    return variant, codes.regroup(format.group)


def _holder(format: WeightFormat) -> tuple[str, WeightOnlyBackend, Options]:
    for name, backend in BACKENDS.items():
        values = backend.options.asking_for(format)
        if (options := backend.options(**values)).apply(backend.format) == format:
            changed = {key: value for key, value in values.items() if value != getattr(backend.options, key)}
            return (
                name + "".join(f":{key}={value}".lower() for key, value in changed.items()),
                backend,
                options,
            )
    raise qplug.FormatError(f"no backend holds {format}")
