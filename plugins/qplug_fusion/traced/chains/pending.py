"""The operations that have been held back, and the tensors that are waiting for their results."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from qplug_fusion.traced.graph import Layout
from qplug_kernels.chains import chain as limits
from qplug_kernels.chains.chain import STAGED, Chain, Read, Value, local_block_counts
from qplug_kernels.chains.launch import run_chain
from qplug_kernels.runtime.params import ceil_div

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# A chain that stages nothing gives each block this many elements.
_FREE_SHARE = 256


class DoesNotFitError(Exception):
    """The operation cannot join this chain."""


@dataclass
class Pending:
    """A chain in the making. It does not keep its results alive, so that dead ones need not be stored."""

    values: list[Value] = field(default_factory=list)
    inputs: dict[int, Tensor] = field(default_factory=dict)
    # The latest value in each storage that is waiting.
    results: dict[StorageWeakRef, int] = field(default_factory=dict)
    # The values that depend on a staged one, and which only one block can therefore compute.
    bound: set[int] = field(default_factory=set)
    # How many blocks could run the chain, or `None` for any number.
    block_counts: frozenset[int] | None = None

    def copy(self) -> Pending:
        return Pending([*self.values], {**self.inputs}, {**self.results}, {*self.bound}, self.block_counts)

    def read(self, tensor: Tensor) -> Read:
        layout = Layout.of(tensor)
        number = self.results.get(StorageWeakRef(tensor.untyped_storage()))
        if number is not None and self.values[number].dtype == tensor.dtype:
            return Read(number, layout.shape, layout.strides, layout.offset)
        # A float holds a place within a row exactly, but not any integer.
        reach = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
        if number is not None or tensor.dtype not in (*FLOATS, torch.bool) or reach >= 2**31:
            raise DoesNotFitError
        # The tensor itself may be given another shape or storage before the chain runs.
        self.inputs[len(self.values)] = tensor.detach()
        self.values.append(Value("input", tensor.dtype))
        return Read(len(self.values) - 1, layout.shape, layout.strides)

    def add(self, value: Value) -> Read:
        """Add a value, and give a view of all of it."""
        number, counts = len(self.values), self.block_counts
        if value.operation in STAGED:
            rows = math.prod(value.shape[:-1])
            dividing = frozenset(count for count in range(1, rows + 1) if rows % count == 0)
            counts = dividing if counts is None else counts & dividing
            self.bound.add(number)
        for read in (read for read in value.reads if read.value in self.bound):
            # The numbers of the values do not matter, and would spoil the cache.
            unnumbered = dataclasses.replace(value, arguments=tuple(map(_unnumbered, value.reads)))
            counts = local_block_counts(unnumbered, _unnumbered(read), self.values[read.value].size, counts)
            self.bound.add(number)
        self.values.append(value)
        if counts is not None:
            largest = max(
                *(each.size for each in self.values), *(math.prod(each.shape) for each in value.reads)
            )
            staged = sum(each.size for each in self.values if each.operation in STAGED)
            fewest = max(largest / limits.MAX_SHARE, staged / limits.MAX_STAGED_FLOATS)
            self.block_counts = counts = frozenset(count for count in counts if count >= fewest)
        if number >= limits.MAX_VALUES or (counts is not None and not counts):
            raise DoesNotFitError
        return Read(number, value.shape, value.strides)

    def is_whole(self, tensor: Tensor) -> bool:
        """Return whether the tensor is all of a waiting result, so that a new value can replace it."""
        number = self.results.get(StorageWeakRef(tensor.untyped_storage()))
        value = None if number is None else self.values[number]
        return value is not None and Layout(value.shape, value.strides) == Layout.of(tensor)

    def promise(self, tensor: Tensor, result: Read) -> None:
        """Have the tensor filled with a value that lies as it does."""
        self.results[StorageWeakRef(tensor.untyped_storage())] = result.value

    def run(self, device: torch.device) -> None:
        outputs: dict[int, Tensor] = {}
        for reference, number in self.results.items():
            if (storage := torch.UntypedStorage._new_with_weak_ptr(reference.cdata)) is not None:
                outputs[number] = torch.empty(0, dtype=self.values[number].dtype, device=device).set_(storage)
        needed = set(outputs)
        for number in reversed(range(len(self.values))):
            needed.update(read.value for read in self.values[number].reads if number in needed)
        if outputs:
            kept = sorted(needed)
            values = tuple(_renumbered(self.values[number], kept) for number in kept)
            spread = ceil_div(max(self.values[number].size for number in outputs), _FREE_SHARE)
            blocks = max(self.block_counts) if self.block_counts and needed & self.bound else spread
            inputs = [self.inputs[number] for number in kept if number in self.inputs]
            run_chain(Chain(values, tuple(map(kept.index, outputs)), blocks), inputs, list(outputs.values()))


def _unnumbered(read: Read) -> Read:
    return dataclasses.replace(read, value=0)


def _renumbered(value: Value, kept: list[int]) -> Value:
    arguments = (
        dataclasses.replace(each, value=kept.index(each.value)) if isinstance(each, Read) else each
        for each in value.arguments
    )
    return dataclasses.replace(value, arguments=tuple(arguments))
