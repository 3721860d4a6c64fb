"""Writes the part of `chain.cu` that is a chain's own."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy
import torch

from qplug_kernels.chains.chain import STAGED, Chain, Read, Value
from qplug_kernels.runtime import ELEMENT_TYPES, KernelSpec
from qplug_kernels.runtime.params import ceil_div, next_power_of_two

TYPES = {**ELEMENT_TYPES, torch.bool: "bool", torch.int64: "i64"}
_WARP, _MAX_THREADS = 32, 1024


def block_threads(chain: Chain) -> int:
    """Give each element of the largest share a thread, as far as there are threads."""
    values = [value for value in chain.values if value.operation != "input"]
    ranked = [value.reads[0].shape[-1] * 8 for value in values if value.operation == "rank"]
    sizes = [value.size for value in values]
    sizes += [value.size * value.reads[0].shape[-1] for value in values if value.operation in ("sum", "amax")]
    return min(_MAX_THREADS, next_power_of_two(max(_WARP, ceil_div(max(sizes), chain.blocks), *ranked)))


@functools.cache
def chain_spec(chain: Chain) -> KernelSpec:
    inputs = [number for number, value in enumerate(chain.values) if value.operation == "input"]
    threads, lines = block_threads(chain), []
    for number, value in enumerate(chain.values):
        kind = TYPES[value.dtype]
        if value.operation == "input":
            element = f"widen(static_cast<const {kind}*>(params.tensors[{inputs.index(number)}])[i])"
        elif value.operation in STAGED:
            lines.append(f"__shared__ Staged<{value.size}> s{number};")
            lines.append(f"s{number}.{_staging(value, chain.blocks, threads)};")
            element = f"rounded<{kind}>(s{number}(i))"
        else:
            element = f"rounded<{kind}>({_element(value)})"
        lines.append(f"const auto v{number} = [&](u32 i) {{ return {element}; }};")
    for number in chain.outputs:
        value = chain.values[number]
        lines.append(f"const Output<{TYPES[value.dtype]}, {value.size}> o{number}(v{number});")
    lines += [
        f"o{each}.store(params.tensors[{place}]);" for place, each in enumerate(chain.outputs, len(inputs))
    ]
    body = "\n  ".join(lines)
    return KernelSpec.of(
        Path(__file__).with_name("chain.cu"),
        "chain",
        f"DEVICE void compute(const Params& params, float* scratch) {{\n  {body}\n}}\n",
        BLOCKS=chain.blocks,
        BLOCK_THREADS=threads,
        TENSORS=len(inputs) + len(chain.outputs),
    )


def _staging(value: Value, blocks: int, threads: int) -> str:
    """A staged value is contiguous, so its offsets number its rows."""
    read = value.reads[0]
    if value.operation == "stage":
        return f"fill([&](u32 i) {{ return {_read(read, _coordinates(value))}; }})"
    width, count = read.shape[-1], value.shape[-1]
    rows = value.size // count // blocks
    place = _read(read, [*_coordinates(value)[:-1], "column"])
    element = f"[&](u32 row, u32 column) {{ const u32 i = row * {count}; return {place}; }}"
    if value.operation == "rank":
        lanes = min(_WARP, max(1, threads // next_power_of_two(rows * width)))
        return f"rank<{width}, {count}, {lanes}>({element})"
    lanes = min(next_power_of_two(width), max(_WARP, threads // next_power_of_two(rows)))
    how = "Sum{}, 0" if value.operation == "sum" else "Largest{}, -INFINITE"
    return f"combine<{width}, {lanes}>({how}, scratch, {element})"


def _element(value: Value) -> str:
    """Give the expression for the element at the offset `i`."""
    at, reads = _coordinates(value), value.reads
    if value.operation == "gather":
        return _read(reads[0], [*at[:-1], f"u32({_read(reads[1], at)})"])
    if value.operation == "scatter":
        places = (_read(reads[1], [*at[:-1], str(column)]) for column in range(reads[1].shape[-1]))
        is_hit = " || ".join(f"u32({place}) == {at[-1]}" for place in places)
        return f"{is_hit} ? {_read(value.arguments[2], at)} : {_read(reads[0], at)}"
    if value.operation == "cat":
        position, start, choices = at[value.axis], 0, ""
        for read in reads:
            at[value.axis] = f"({position} - {start})"
            start += read.shape[value.axis]
            choices += f"{position} < {start} ? {_read(read, at)} : "
        return f"{choices}0.0f"
    # The usual argument lies as the value does, and needs no coordinates.
    arguments = (
        f"v{each.value}(i + {each.offset})" if _lies_like(each, value) else _read(each, at)  # type: ignore[union-attr]
        for each in value.arguments
    )
    return f"op::{value.operation}({', '.join(arguments)})"


def _lies_like(argument: Read | float, value: Value) -> bool:
    if not isinstance(argument, Read):
        return False
    axes = zip(value.shape, value.strides, argument.strides, strict=True)
    return all(size == 1 or own == other for size, own, other in axes)


def _coordinates(value: Value) -> list[str]:
    axes = zip(value.shape, value.strides, strict=True)
    return ["0" if size == 1 else f"(i / {stride} % {size})" for size, stride in axes]


def _read(argument: Read | float, coordinates: list[str]) -> str:
    if not isinstance(argument, Read):
        with numpy.errstate(over="ignore"):
            return f"__uint_as_float({numpy.float32(argument).view(numpy.uint32):#x}u)"
    axes = zip(coordinates, argument.strides, strict=True)
    terms = [f"{place} * {stride}" for place, stride in axes if place != "0" and stride]
    return f"v{argument.value}({' + '.join([*terms, str(argument.offset)])})"
