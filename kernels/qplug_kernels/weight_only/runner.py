"""Runs weight-only layers on an NVIDIA GPU: "sm90" on Hopper, and "sm80" on Ampere and later."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.decoder.rows import rms_norm
from qplug_kernels.decoder.terms import RmsNorm
from qplug_kernels.runtime import PlanCache, device_info
from qplug_kernels.steps import FusingRunner, Steps
from qplug_kernels.weight_only.choice import choose
from qplug_kernels.weight_only.matvec import Matvec
from qplug_kernels.weight_only.normed_product import NormedProduct
from qplug_kernels.weight_only.product import KERNEL_DTYPES, Layer, arranged
from qplug_kernels.weight_only.reference import ReferenceRunner
from qplug_kernels.weight_only.tiles import Tile
from qplug_kernels.weight_only.unpacking import Tiles, Unpacking

_ALIGNMENT = 16
# The input values in one 16-byte load.
_VECTOR = 8


class Product(NormedProduct):
    """Maps a contiguous, 16-byte aligned [..., K] of one 16-bit dtype to an output, or to a list of several.

    norm: applied first. A few tokens get it inside the product's kernel, and more a pass of its own.
    gate: gives `gate(first layer) * second layer`.
    addend (of a call): like the one output, and added to it.

    `tile` overrides the choice of kernel.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        unpacking: Unpacking,
        kernel: str,
        norm: RmsNorm | None = None,
        gate: str | None = None,
        tile: Matvec | Tile | None = None,
    ) -> None:
        super().__init__(layers, norm, gate)
        self._unpacking, self._kernel, self._tile = unpacking, kernel, tile
        self._cache: PlanCache[Callable[[Tensor, Tensor | None], list[Tensor]]] = PlanCache()

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Any:
        if missing := -x.shape[-1] % _VECTOR:
            x = functional.pad(x, (0, missing))
        plan = self._cache.plans.get(key := x.numel()) or self._cache.add(key, self._plan(x))
        outputs = plan(x, addend)
        return outputs if len(outputs) > 1 else outputs[0]

    def _plan(self, x: Tensor) -> Callable[[Tensor, Tensor | None], list[Tensor]]:
        chosen, norm = self._choose(x), self._norm
        if isinstance(chosen, Matvec):
            return chosen.prepare(self._layers, norm)
        launch = chosen.prepare(self._shape(x), self._unpacking, self._layers, device_info(x.device))
        return launch if norm is None else lambda x, addend: launch(rms_norm(x, norm)[1], addend)

    def _choose(self, x: Tensor) -> Matvec | Tile:
        return self._tile or choose(self._shape(x), self._unpacking, self._kernel, device_info(x.device))

    def _matvec(self, x: Tensor) -> Matvec | None:
        return chosen if isinstance(chosen := self._choose(x), Matvec) else None


class CudaRunner(FusingRunner):
    """FP32 inputs, which tensor cores would round, go to the reference, and `implementation` then says so."""

    known_steps = frozenset({"others", "norm", "norm_offset", "glu"})

    def __init__(self, weight: Tiles, reference: ReferenceRunner, kernel: str) -> None:
        self.implementation = self._kernel = kernel
        self._weight, self._reference, bias = weight, reference, reference.bias
        stored = (weight.codes, weight.scales)
        codes, scales = (each.clone() if each.data_ptr() % _ALIGNMENT else each for each in stored)
        self.extra_bytes = sum(each.nbytes for each in stored if each.data_ptr() % _ALIGNMENT)
        self._layers = {
            dtype: Layer(
                weight.out_features,
                codes,
                None if bias is None else bias.to(dtype),
                scales,
                weight.row_scales,
            )
            for dtype in KERNEL_DTYPES
        }
        self._products = {
            dtype: Product([self._layers[dtype]], weight.unpacking, kernel) for dtype in KERNEL_DTYPES
        }
        # An overlapping launch reads the weights before it waits for the kernel in front of it.
        torch.cuda.current_stream(codes.device).synchronize()

    def __call__(self, input: Tensor) -> Tensor:
        if product := self._products.get(input.dtype):
            output: Tensor = product(input)
            return output
        self.implementation = "reference (FP32 inputs)"
        return self._reference(input)

    def fuse_steps(self, dtype: torch.dtype, steps: Steps) -> Product | None:
        weight, others = self._weight, steps.others
        norm = RmsNorm.of(steps.norm, weight.in_features, dtype, weight.codes.device)
        if dtype not in KERNEL_DTYPES or (steps.norm and not norm):
            return None
        if not all(
            isinstance(each, CudaRunner) and each._weight.unpacking == weight.unpacking for each in others
        ):
            return None
        norm = norm and replace(norm, offset=steps.norm_offset)
        layers = arranged([runner._layers[dtype] for runner in (self, *others)], steps.glu)
        return None if layers is None else Product(layers, weight.unpacking, self._kernel, norm, steps.glu)
