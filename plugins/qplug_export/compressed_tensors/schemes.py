"""Turns `qplug.Codes` into a scheme and a layer's tensors of compressed-tensors and back, as they are."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import qplug
from qplug_export import fp4

_NVFP4, _MXFP4 = qplug.KNOWN_FORMATS["NVFP4"], qplug.KNOWN_FORMATS["MXFP4"]
_NVFP4_DIVIDED = replace(_NVFP4, scales="e4m3_divided")
_FLOAT_SCALES: Mapping[torch.dtype, Any] = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
}


def scheme_of(format: qplug.WeightFormat, rounds_inputs: bool = False) -> dict[str, Any] | None:
    """A config group without its targets, or `None` if no scheme holds the format.

    FP8 with groups and rounded inputs stands for square blocks, whose rows repeat their scale.
    """
    numbers = {"num_bits": format.bits, "type": "int" if format.is_integer else "float", "symmetric": True}
    strategy = {"strategy": "group", "group_size": format.group} if format.group else {"strategy": "channel"}
    weights: dict[str, Any] = numbers | strategy | {"dynamic": False}
    if format in (_NVFP4, _NVFP4_DIVIDED) and not rounds_inputs:
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        return {"format": "nvfp4-pack-quantized", "weights": weights}
    if format == _MXFP4 and not rounds_inputs:
        return {"format": "mxfp4-pack-quantized", "weights": weights | {"scale_dtype": "torch.uint8"}}
    if format.scale_bits <= 8 or format.minimums or format.levels not in (_signed(format.bits), qplug.E4M3):
        return None
    if not rounds_inputs:
        shifted = {"symmetric": False, "zp_dtype": "torch.int8"} if format.zero_point else {}
        storage = "pack-quantized" if format.is_integer else "naive-quantized"
        return {"format": storage, "weights": weights | shifted}
    if format.bits < 8 or format.zero_point or (format.is_integer and format.group):
        return None
    inputs = numbers | (strategy if format.group else {"strategy": "token"}) | {"dynamic": True}
    if format.group:
        weights = numbers | {"strategy": "block", "block_structure": [format.group] * 2, "dynamic": False}
    return {"format": f"{numbers['type']}-quantized", "weights": weights, "input_activations": inputs}


def to_tensors(codes: qplug.Codes) -> dict[str, Tensor]:
    """The tensors of one layer [N, K], by their names under it. Raises `FormatError` if it has no scheme."""
    format, scales = codes.format, codes.scales
    if (scheme := scheme_of(format, codes.rounds_inputs)) is None:
        raise qplug.FormatError("it has no scheme for this number format")
    if format.levels == qplug.E2M1:
        if (features := codes.values.shape[1]) % (format.group or 1):
            raise qplug.FormatError(f"groups of {format.group} do not divide {features} features")
        packed = _pack(fp4.bits_of(codes.indices()), 4).view(torch.uint8)
        stored = format.store_scales(scales, codes.outer_scales).contiguous()
        if format == _MXFP4:
            return {"weight_packed": packed, "weight_scale": stored}
        return {
            "weight_packed": packed,
            "weight_scale": stored.view(torch.float8_e4m3fn),
            "weight_global_scale": fp4.global_scale(codes, divides=True),
        }
    if scheme["format"] != "pack-quantized":
        if format.group and codes.rounds_inputs:
            scales = scales[:: format.group]
            if not torch.equal(scales.repeat_interleave(format.group, 0)[: len(codes.scales)], codes.scales):
                raise qplug.FormatError(f"the rows of a block of {format.group} have different scales")
        values = codes.values.to(torch.int8 if format.is_integer else torch.float8_e4m3fn)
        return {"weight": values.contiguous(), "weight_scale": scales.contiguous()}
    tensors = {
        "weight_packed": _pack(codes.indices(), format.bits),
        "weight_scale": scales.contiguous(),
        "weight_shape": torch.tensor(codes.values.shape),
    }
    if codes.zero_points is not None:
        tensors["weight_zero_point"] = _pack(
            format.indices_of(codes.zero_points).T, format.bits
        ).T.contiguous()
    return tensors


def from_tensors(scheme: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> qplug.Codes:
    """Read one layer, given its config group. Raises `FormatError`, naming what does not fit.

    The codes round their inputs if the scheme does so for each call, to the weights' own 8 bits.
    """
    weights, inputs = scheme.get("weights") or {}, scheme.get("input_activations") or {}
    kind, bits = numbers = weights.get("type", "int"), weights.get("num_bits", 8)
    if numbers == ("float", 4) and weights.get("symmetric", True):
        return _read_fp4(weights, tensors)
    if numbers == ("float", 8) and weights.get("symmetric", True):
        values = _tensor(tensors, "weight", torch.float8_e4m3fn)
    elif kind != "int" or bits not in range(1, 9):
        raise qplug.FormatError(f"no weight format holds the scheme {dict(weights)}")
    elif "weight_packed" in tensors:
        outputs, features = _tensor(tensors, "weight_shape", torch.int64, torch.int32, shape=(2,)).tolist()
        packed = _tensor(tensors, "weight_packed", torch.int32, shape=(outputs, _words(features, bits)))
        values = unpack_words(packed, bits, features).view(torch.int8) + _signed(bits)[0]
    else:
        values = _within(_tensor(tensors, "weight", torch.int8), bits, "weight")

    rows, group = _sharing(weights, len(values))
    shape = (math.ceil(len(values) / rows), math.ceil(values.shape[1] / (group or values.shape[1])))

    def by_row(numbers: Tensor) -> Tensor:
        return numbers.repeat_interleave(rows, 0)[: len(values)]

    scales = by_row(_tensor(tensors, "weight_scale", *_FLOAT_SCALES, shape=shape))
    levels, has_zero_points = (
        _signed(bits) if kind == "int" else qplug.E4M3,
        not weights.get("symmetric", True),
    )
    format = qplug.WeightFormat(levels, group, _FLOAT_SCALES[scales.dtype], has_zero_points)
    is_alike = bits == 8 and (inputs.get("type", "int"), inputs.get("num_bits", 8)) == numbers
    codes = qplug.Codes(
        values, scales, format=format, rounds_inputs=is_alike and inputs.get("dynamic") is True
    )
    if has_zero_points:
        if "weight_packed" in tensors and rows == 1:
            packed = _tensor(
                tensors, "weight_zero_point", torch.int32, shape=(_words(shape[0], bits), shape[1])
            )
            codes.zero_points = format.levels_at(unpack_words(packed.T, bits, shape[0]).T)
        else:
            plain = _within(
                _tensor(tensors, "weight_zero_point", torch.int8, shape=shape), bits, "weight_zero_point"
            )
            codes.zero_points = format.levels_at(format.indices_of(by_row(plain)))
        codes.values = values - codes.for_each_feature(codes.zero_points)
    return codes


def _read_fp4(weights: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> qplug.Codes:
    packed, group = _tensor(tensors, "weight_packed", torch.uint8), weights.get("group_size")
    outputs, features = len(packed), 2 * packed.shape[1]
    if group not in (16, 32):
        raise qplug.FormatError(f"4-bit floats come in groups of 16 or 32, not {group}")
    format, outer, dtype = _MXFP4, None, torch.uint8
    if group == 16:
        divisor = _tensor(tensors, "weight_global_scale", torch.float32, shape=(1, 1))
        if not 0 < float(divisor) < math.inf:
            raise qplug.FormatError(f'"weight_global_scale" must be a positive number, not {float(divisor)}')
        is_power_of_two = math.frexp(float(divisor))[0] == 0.5
        format, outer = (_NVFP4, 1 / divisor) if is_power_of_two else (_NVFP4_DIVIDED, divisor)
        outer, dtype = outer.expand(outputs, 1), torch.float8_e4m3fn
    stored = _tensor(tensors, "weight_scale", dtype, shape=(outputs, math.ceil(features / group)))
    values = format.levels_at(fp4.places_of(unpack_words(packed, 4, features)))
    return qplug.Codes(values, format.load_scales(stored, outer), format=format, outer_scales=outer)


def _sharing(weights: Mapping[str, Any], outputs: int) -> tuple[int, int | None]:
    """How many rows share a scale, and how many features, unless all do."""
    group, block = weights.get("group_size"), weights.get("block_structure")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(group, "group")
    if strategy in ("tensor", "channel"):
        return outputs if strategy == "tensor" else 1, None
    sizes = [1, group] if strategy == "group" else block if strategy == "block" else None
    sizes = [int(each) for each in sizes.split("x") if each.isdigit()] if isinstance(sizes, str) else sizes
    if not (isinstance(sizes, list) and len(sizes) == 2 and all(type(n) is int and n > 0 for n in sizes)):
        raise qplug.FormatError(f"no weight format holds the scheme {dict(weights)}")
    return min(sizes[0], outputs), sizes[1]


def _tensor(
    tensors: Mapping[str, Tensor], name: str, *dtypes: torch.dtype, shape: tuple[int, ...] | None = None
) -> Tensor:
    """A tensor of one of the dtypes, and of the shape or else a matrix. A single number may have any axes."""
    if (tensor := tensors.get(name)) is None:
        raise qplug.FormatError(f'"{name}" is missing')
    if shape and tensor.numel() == math.prod(shape) == 1:
        tensor = tensor.reshape(shape)
    if (
        tensor.dtype not in dtypes
        or not tensor.numel()
        or (tensor.shape != shape if shape else tensor.ndim != 2)
    ):
        wanted = f"{' or '.join(map(str, dtypes))} {list(shape) if shape else '[N, K]'}"
        raise qplug.FormatError(f'"{name}" must be {wanted}, but is {tensor.dtype} {list(tensor.shape)}')
    return tensor


def _within(integers: Tensor, bits: int, name: str) -> Tensor:
    if not all(int(end) in _signed(bits) for end in integers.aminmax()):
        raise qplug.FormatError(f'"{name}" holds numbers of more than {bits} bits')
    return integers


def _signed(bits: int) -> range:
    return range(-(2 ** (bits - 1)), 2 ** (bits - 1))


def _words(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Make each row of uint8 codes one stream of bits, lowest first, in int32 words."""
    rows, count = codes.shape
    # Eight codes fill a whole number of bytes.
    eights = functional.pad(codes, (0, -count % 32)).unflatten(1, (-1, 8))
    joined = torch.zeros(eights.shape[:2], dtype=torch.int64, device=codes.device)
    for place in range(8):
        joined |= eights[..., place].long() << place * bits
    stream = joined.view(torch.uint8).view(rows, -1, 8)[..., :bits].contiguous().view(rows, -1)
    return stream.view(torch.int32)[:, : _words(count, bits)].contiguous()


def unpack_words(packed: Tensor, bits: int, count: int) -> Tensor:
    """The uint8 [rows, count] that `_pack` was given."""
    stream = packed.contiguous().view(-1).view(torch.uint8).view(len(packed), -1)
    eights = functional.pad(stream, (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits))
    joined = functional.pad(eights, (0, 8 - bits)).contiguous().view(torch.int64)
    codes = [(joined >> place * bits & 2**bits - 1).to(torch.uint8) for place in range(8)]
    return torch.cat(codes, -1).flatten(1)[:, :count]
