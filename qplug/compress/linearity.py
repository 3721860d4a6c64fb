"""Whether a subclass of `nn.Linear` with a `forward` of its own, such as Falcon's, computes just the same."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Trying values would miss a clamp that they do not reach, so nothing else may be called at all.
_LINEAR_STEPS = frozenset(
    {"__get__", "add", "add_", "addmm", "contiguous", "dim", "linear", "matmul", "mm", "permute"}
    | {"reshape", "size", "t", "transpose", "view"}
)
_FEATURES, _OUTPUTS = 4, 3


def is_only_linear(layer: nn.Linear) -> bool:
    """Tries a small copy, so it costs next to nothing and needs no weights."""
    forward = type(layer).forward
    small = object.__new__(type(layer))
    vars(small).update(vars(nn.Linear(_FEATURES, _OUTPUTS, device="meta")))
    try:
        # The copy has none of the subclass's own attributes, so a `forward` that depends on one fails.
        if len(inspect.signature(forward).parameters) != 2 or _reads_own_attribute(layer, small):
            return False
        dtype = layer.weight.dtype
        small.weight = nn.Parameter(_numbers((_OUTPUTS, _FEATURES), dtype))
        small.register_parameter(
            "bias", None if layer.bias is None else nn.Parameter(_numbers((_OUTPUTS,), dtype))
        )
        inputs = [_numbers((*rows, _FEATURES), dtype) for rows in ((5,), (2, 3))]
        return all(_agrees(small.train(mode), input) for mode in (False, True) for input in inputs)
    except Exception:
        return False


def _reads_own_attribute(layer: nn.Linear, plain: nn.Linear) -> bool:
    """One that the class has a default for, or that is read with `getattr`."""
    code = inspect.unwrap(type(layer).forward).__code__
    return not (vars(layer).keys() - vars(plain).keys()).isdisjoint((*code.co_names, *code.co_consts))


def _numbers(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Small whole numbers, whose products are exact in every dtype."""
    return (torch.arange(torch.Size(shape).numel(), device="cpu") * 3 % 7 - 2).to(dtype).view(*shape)


def _agrees(layer: nn.Linear, input: Tensor) -> bool:
    with torch.no_grad(), torch._C._DisableAutocast():
        expected = nn.functional.linear(input, layer.weight, layer.bias)
        with _OnlyLinearSteps():
            output = layer.forward(input)
        return output.dtype == expected.dtype and torch.equal(output, expected)


class _OnlyLinearSteps(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func.__name__ not in _LINEAR_STEPS:
            raise TypeError(f"{func.__name__} is no part of a linear map")
        return func(*args, **(kwargs or {}))
