"""Chooses what runs a block-sparse layer for each shape of input, and holds the copies that this needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.bsr import cost
from qplug_kernels.bsr.launcher import KERNEL_DTYPES, Launcher
from qplug_kernels.bsr.reference import reference_linear, torch_linear
from qplug_kernels.bsr.weight import BsrWeight
from qplug_kernels.runtime import PlanCache, fallback_name, kernel_obstacle

# Before its first call, a runner names what it would run for this many tokens.
_TYPICAL_TOKENS = 16384
_ALIGNMENT = 16


class _Plan(NamedTuple):
    implementation: str
    run: Callable[[Tensor], Tensor]


def obstacle(kernel: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a value of the option `kernel` cannot be honoured, or `None` if it can."""
    if reason := kernel_obstacle(kernel, device, instead="sparse"):
        return reason
    if kernel in ("sm90", "sm80") and dtype not in KERNEL_DTYPES:
        return f"kernel={kernel} needs a model in float16 or bfloat16, not {dtype}"
    return None


def _best_family(device: torch.device) -> str | None:
    return next((family for family in ("sm90", "sm80") if kernel_obstacle(family, device) is None), None)


class BsrRunner:
    """[..., K] -> [..., N], for a contiguous, 16-byte aligned input on the weight's device.

    `implementation` names what ran last: "sm90", "sm80", "dense", "torch" or "reference". Only kernel="auto"
    ever runs dense. Where the device or the input's dtype has no kernel, the sparse path is the reference.
    On a GPU that the kernels cannot use, the reason follows the name.
    """

    def __init__(self, weight: BsrWeight, bias: Tensor | None, kernel: str = "auto") -> None:
        weight.validate()
        self._weight, self._kernel = weight, kernel
        self._bias = None if bias is None else bias.detach()
        family = None if kernel in ("torch", "reference") else _best_family(weight.values.device)
        self._launcher = Launcher(weight, bias, "sm80" if kernel == "sm80" else family) if family else None
        self._copies: dict[tuple[str, torch.dtype], Tensor] = {}
        self._cache = PlanCache[_Plan]()
        self.implementation = self._named(self._choose(_TYPICAL_TOKENS, weight.values.dtype))

    @property
    def extra_bytes(self) -> int:
        """The kernels' schedules, the dense weight if a call needed it, and copies in the inputs' dtypes."""
        schedules = self._launcher.table_bytes if self._launcher else 0
        return schedules + sum(copy.nbytes for copy in self._copies.values())

    def __call__(self, input: Tensor) -> Tensor:
        key = (input.shape, input.dtype)
        self.implementation, run = self._cache.plans.get(key) or self._cache.add(key, self._plan(*key))
        return run(input)

    def _choose(self, tokens: int, dtype: torch.dtype) -> str:
        if self._kernel in ("torch", "reference"):
            return self._kernel
        may_run_dense = self._kernel == "auto"
        if self._launcher is None or dtype not in KERNEL_DTYPES:
            return "dense" if may_run_dense and cost.dense_beats_reference(self._weight) else "reference"
        return "dense" if may_run_dense and self._launcher.loses_to_dense(tokens) else self._launcher.family

    def _named(self, choice: str) -> str:
        return choice if choice == self._kernel else fallback_name(self._weight.values.device, choice)

    def _plan(self, shape: torch.Size, dtype: torch.dtype) -> _Plan:
        name = self._choose(math.prod(shape[:-1]), dtype)
        if name == "reference":
            return _Plan(
                self._named(name), functools.partial(reference_linear, weight=self._weight, bias=self._bias)
            )
        if name == "dense":
            dense = self._copy("dense", dtype, lambda: self._weight.to_dense().to(dtype))
            bias = self._bias_as(dtype)
            return _Plan(self._named(name), lambda input: functional.linear(input, dense, bias))
        if name == "torch":
            # On the CPU, torch multiplies BSR tensors in FP32 and FP64 only.
            wide = dtype if self._weight.values.is_cuda else torch.float32
            sparse, bias, width = self._weight_as(wide).to_torch(), self._bias_as(wide), self._weight.shape[0]
            return _Plan(name, lambda input: torch_linear(input.to(wide), sparse, bias, width).to(dtype))
        assert self._launcher is not None
        return _Plan(name, self._launcher.prepare(self._weight_as(dtype), shape))

    def _weight_as(self, dtype: torch.dtype) -> BsrWeight:
        return replace(self._weight, values=self._cast("values", self._weight.values, dtype))

    def _bias_as(self, dtype: torch.dtype) -> Tensor | None:
        return None if self._bias is None else self._cast("bias", self._bias, dtype)

    def _cast(self, role: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.dtype == dtype and not tensor.data_ptr() % _ALIGNMENT:
            return tensor
        return self._copy(role, dtype, lambda: tensor.to(dtype, copy=True))

    def _copy(self, role: str, dtype: torch.dtype, make: Callable[[], Tensor]) -> Tensor:
        if (role, dtype) not in self._copies:
            # A copy made during a capture would hold nothing until the graph is first replayed.
            if self._weight.values.is_cuda and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "run a bsr layer once on such an input before capturing it in a CUDA graph"
                )
            with torch.inference_mode(False):
                self._copies[role, dtype] = make()
        return self._copies[role, dtype]
