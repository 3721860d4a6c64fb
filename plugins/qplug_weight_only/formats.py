"""The built-in backends of this family, which entry points name. This imports no torch."""

from __future__ import annotations

import math
from dataclasses import replace

import qplug
from qplug import KNOWN_FORMATS, WeightFormat
from qplug_weight_only.backend import WeightOnlyBackend
from qplug_weight_only.options import GROUPS, Fp8Options, IntegerOptions, Nvfp4Options, Options


def _integers(bits: int) -> WeightOnlyBackend:
    summary = f"{bits}-bit weights in groups, 16-bit activations"
    return WeightOnlyBackend(
        summary, WeightFormat(range(-(2 ** (bits - 1)), 2 ** (bits - 1)), 128), IntegerOptions
    )


def _llama_cpp(name: str, fallback: str | None = None) -> WeightOnlyBackend:
    format = KNOWN_FORMATS[name]
    summary = f"llama.cpp's {name}: {format.bits_per_weight(256):.3g} bits a weight, 16-bit activations"
    return WeightOnlyBackend(summary, format, fallback=fallback)


int2, int3, int4, int5, int6, int8_weights = map(_integers, (2, 3, 4, 5, 6, 8))
fp8_weights = WeightOnlyBackend(
    "8-bit float weights, 16-bit activations", WeightFormat(qplug.E4M3, None, "fp32"), Fp8Options
)
nvfp4 = WeightOnlyBackend(
    "4-bit floats with an FP8 scale for 16, 16-bit activations", KNOWN_FORMATS["NVFP4"], Nvfp4Options
)
mxfp4 = WeightOnlyBackend(
    "4-bit floats with a power of two for 32, 16-bit activations", KNOWN_FORMATS["MXFP4"]
)
# A fallback is GGUF's smallest type with blocks of 32 that has at least as many bits.
iq4_nl = _llama_cpp("IQ4_NL")
iq4_xs, q2_k, q3_k, q4_k = (_llama_cpp(name, "IQ4_NL") for name in ("IQ4_XS", "Q2_K", "Q3_K", "Q4_K"))
q5_k, q6_k = _llama_cpp("Q5_K", "Q5_0"), _llama_cpp("Q6_K", "Q8_0")

BACKENDS = {
    "int2": int2,
    "int3": int3,
    "int4": int4,
    "int5": int5,
    "int6": int6,
    "int8-weights": int8_weights,
    "fp8-weights": fp8_weights,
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
