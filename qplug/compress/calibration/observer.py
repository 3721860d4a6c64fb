"""Sums up the inputs of one block's layers as they pass."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qplug.compress.calibration.padding import first_rows, without_padding
from qplug.errors import QplugError
from qplug.records import StatisticName, Statistics

# The Hessian is symmetric, so only its upper panels of this many rows are multiplied out.
_PANEL = 256
_MAX_COUNTED = 1 << 16


class Sighting:
    """Recognizes a tensor that comes by again unchanged, without keeping it alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)
        self._version = _version(tensor)

    def matches(self, tensor: Tensor) -> bool:
        return self._tensor() is tensor and self._version == _version(tensor)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def layer_input(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor:
    tensor: Tensor = args[0] if args else next(iter(kwargs.values()))
    return tensor


class _Hessian:
    """The sum of outer products of the rows that a layer multiplies by its weight."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._upper: Tensor | None = None
        self._rows = 0

    def add(self, tensor: Tensor) -> None:
        for rows in _rows(self._layer, tensor):
            width = rows.shape[1]
            if self._upper is None:
                self._upper = rows.new_zeros(width, width)
            add_outer_products(self._upper, rows)
            self._rows += len(rows)

    @functools.cached_property
    def finished(self) -> Tensor:
        assert self._upper is not None
        return mirrored(self._upper.mul_(2 / self._rows))


def add_outer_products(upper: Tensor, rows: Tensor) -> None:
    """Add those of FP32 rows [..., R, K] to the upper triangle of [..., K, K]. The rest of it is junk."""
    add_product = Tensor.addmm_ if rows.ndim == 2 else Tensor.baddbmm_
    for start in range(0, rows.shape[-1], _PANEL):
        panel = slice(start, start + _PANEL)
        add_product(upper[..., panel, start:], rows[..., panel].mT, rows[..., start:])


def mirrored(upper: Tensor) -> Tensor:
    """Make [..., K, K] symmetric in place, from its upper triangle."""
    return upper.triu_().add_(upper.triu(1).mT)


def nonfinite_input(name: str) -> QplugError:
    return QplugError(
        f"the calibration data gives NaN or inf at the input of {name}; "
        "check the data, or use bfloat16 or float32"
    )


def _rows(layer: nn.Module, tensor: Tensor) -> Iterator[Tensor]:
    """[rows, K] FP32 pieces. A convolution's patches are several times its input, so they come by image."""
    if not isinstance(layer, nn.Conv2d):
        yield tensor.reshape(-1, tensor.shape[-1]).float()
        return
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    for image in tensor.reshape(-1, *tensor.shape[-3:]):
        padded = functional.pad(image.float(), layer._reversed_padding_repeated_twice, mode)
        groups = padded.unflatten(0, (layer.groups, -1))
        patches = functional.unfold(groups, layer.kernel_size, layer.dilation, stride=layer.stride)
        yield patches.mT.flatten(0, 1)


def _patch_shape(layer: nn.Module) -> tuple[Any, ...]:
    """Layers that read one tensor have one Hessian if this is equal."""
    if not isinstance(layer, nn.Conv2d):
        return ()
    return layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode


def _channel_axis(layer: nn.Module) -> int:
    return -3 if isinstance(layer, nn.Conv2d) else -1


def _other_axes(tensor: Tensor, axis: int) -> list[int]:
    return [dim for dim in range(tensor.ndim) if dim != axis % tensor.ndim]


def _total(tensor: Tensor, axis: int) -> Tensor:
    """[size of axis] FP32: the sum at each index of that axis."""
    others = _other_axes(tensor, axis)
    return tensor.sum(others, dtype=torch.float32) if others else tensor.float()


def _largest(tensor: Tensor, axis: int) -> Tensor:
    """[size of axis] FP32: the largest magnitude at each index of that axis."""
    others = _other_axes(tensor, axis)
    # Two reductions, where `abs` would make a copy.
    return (torch.maximum(tensor.amax(others), -tensor.amin(others)) if others else tensor.abs()).float()


def signatures(tensor: Tensor, axis: int) -> Tensor:
    """[rows] FP32: a number for each vector along the axis, which tells different ones apart."""
    rows = tensor.movedim(axis, -1)
    return (
        (rows * torch.linspace(1, 2, rows.shape[-1], dtype=torch.float32, device=rows.device))
        .sum(-1)
        .flatten()
    )


def weight_amax(layer: Any) -> Tensor:
    weight = layer.weight.detach()
    if isinstance(layer, nn.Conv2d):
        return torch.cat([_largest(group, 1) for group in weight.chunk(layer.groups)])
    # What is not an nn.Linear is GPT-2's Conv1D, whose weight is [K, N].
    return _largest(weight, 1 if isinstance(layer, nn.Linear) else 0)


class _Input:
    """What the layers that read one tensor have seen."""

    def __init__(self, axis: int, device: torch.device) -> None:
        self.axis = axis
        self.device = device
        self.readers: list[nn.Module] = []
        self.amax: Tensor | None = None
        self.total = torch.zeros((), device=device)
        self.rows = 0
        self.first_total = torch.zeros((), device=device)
        self.sequences = 0
        self.signatures = torch.empty(0, dtype=torch.float32, device=device)
        self.hessians: dict[tuple[Any, ...], _Hessian] = {}
        self._last: Sighting | None = None
        self._counted: set[tuple[Any, ...]] = set()

    def just_saw(self, tensor: Tensor) -> bool:
        return self._last is not None and self._last.matches(tensor)

    def add(
        self, layer: nn.Module, given: Tensor, tensor: Tensor, firsts: Tensor | None, with_hessian: bool
    ) -> None:
        """`tensor` is the part of the `given` input that counts, and `firsts` its sequences' first rows."""
        if not self.just_saw(given):
            self._last, self._counted = Sighting(given), set()
            if len(self.signatures) <= _MAX_COUNTED:
                new = signatures(tensor, self.axis).to(self.device)
                self.signatures = torch.cat([self.signatures, new]).unique()
            largest = _largest(tensor, self.axis).to(self.device)
            self.amax = largest if self.amax is None else torch.maximum(self.amax, largest)
            self.total = self.total + _total(tensor, self.axis).to(self.device)
            self.rows += tensor.numel() // len(largest)
            if firsts is not None:
                self.first_total = self.first_total + _total(firsts, self.axis).to(self.device)
                self.sequences += len(firsts)
        shape = _patch_shape(layer)
        if with_hessian and shape not in self._counted:
            self._counted.add(shape)
            self.hessians.setdefault(shape, _Hessian(layer)).add(tensor.to(self.device))

    @functools.cached_property
    def weight_amax(self) -> Tensor:
        return functools.reduce(torch.maximum, (weight_amax(layer).to(self.device) for layer in self.readers))


class Observer:
    """The statistics of some layers. Those that are first seen reading the same tensor share theirs.

    Set `masks` to the `position_masks` of each batch before it runs, and `first_half` to its share in the
    first half of the data.
    """

    def __init__(
        self, layers: Mapping[str, nn.Module], wanted: Collection[StatisticName], device: torch.device | None
    ) -> None:
        self._device = device
        self._layers = dict(layers)
        self._wanted = wanted
        self._inputs: dict[str, _Input] = {}
        self.masks: Sequence[Tensor] = ()
        self.first_half = 1.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for name, layer in self._layers.items():
                hook = functools.partial(self.observe, name)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def take(self, name: str) -> Statistics | None:
        """A layer's statistics, or `None` if it saw no input. The observer then lets go of them."""
        layer, seen = self._layers.pop(name), self._inputs.pop(name, None)
        if seen is None or seen.amax is None:
            return None
        if not seen.amax.isfinite().all():
            raise nonfinite_input(name)
        with_amax = "amax" in self._wanted
        return Statistics(
            amax=seen.amax if with_amax else None,
            weight_amax=seen.weight_amax if with_amax else None,
            mean=seen.total / seen.rows if with_amax else None,
            hessian=seen.hessians[_patch_shape(layer)].finished if "hessian" in self._wanted else None,
            first=seen.first_total / seen.sequences if seen.sequences else None,
            samples=len(seen.signatures) // (math.prod(layer.stride) if isinstance(layer, nn.Conv2d) else 1),
        )

    def observe(self, name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensor = layer_input(args, kwargs)
        counted = tensor if isinstance(layer, nn.Conv2d) else without_padding(tensor, self.masks)
        if not counted.numel():
            return
        if name not in self._inputs:
            axis = _channel_axis(layer)
            same = (seen for seen in self._inputs.values() if seen.axis == axis and seen.just_saw(tensor))
            self._inputs[name] = next(same, None) or _Input(axis, self._device or tensor.device)
            self._inputs[name].readers.append(layer)
        with_hessian = "hessian" in self._wanted
        firsts = first_rows(tensor, self.masks) if with_hessian and not isinstance(layer, nn.Conv2d) else None
        self._inputs[name].add(layer, tensor, counted, firsts, with_hessian)
