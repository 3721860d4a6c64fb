"""Runs linear layers: one GEMM, after a quantize pass unless the GEMM does that itself."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qplug_kernels.int8.cuda.cost_model import choose_tile
from qplug_kernels.int8.cuda.gemm import prepare_gemm
from qplug_kernels.int8.cuda.norms import Norm
from qplug_kernels.int8.cuda.params import QuantizeRowsParams, address_of
from qplug_kernels.int8.cuda.problem import VECTOR, Problem, RowShare, ceil_div, next_power_of_two
from qplug_kernels.int8.cuda.tiles import Tile
from qplug_kernels.int8.weights import Int8Weights
from qplug_kernels.runtime import KernelSpec, Launch, PlanCache, device_info, load_kernel

_MAX_ROW_THREADS = 512
_MIN_BLOCK_THREADS = 128


def row_share(problem: Problem) -> RowShare:
    """Few rows finish soonest if spread thin. Many need more loads in flight in each thread."""
    vectors = 5 if problem.tokens * problem.features > 2**20 else 2
    threads = next_power_of_two(ceil_div(problem.tap_features, VECTOR * vectors))
    return RowShare.among(min(threads, _MAX_ROW_THREADS), problem.features)


def quantize_rows_spec(problem: Problem) -> KernelSpec:
    share = row_share(problem)
    macros = problem.row_macros(share) | {"BLOCK_THREADS": max(share.threads, _MIN_BLOCK_THREADS)}
    return KernelSpec(Path(__file__).with_name("quantize_rows.cu"), "quantize_rows", tuple(macros.items()))


class LinearRunner:
    """Maps a contiguous, 16-byte aligned [..., K] tensor with at least one row to [..., N] of its dtype.

    The rest is for fused blocks in a 16-bit dtype; see `can_fuse`:

    weights: several layers of one shape, input scale and bias dtype give [layers, ..., N].
    norm: a LayerNorm to apply first.
    geglu: gives `values * gelu(gates)` of the two halves of the outputs, [..., N / 2].
    addend (of a call): a tensor like the output, added to it.

    `tile` overrides the cost model.
    """

    def __init__(
        self,
        weights: Int8Weights | Sequence[Int8Weights],
        kernel: str,
        norm: Norm | None = None,
        geglu: bool = False,
        tile: Tile | None = None,
    ) -> None:
        self.implementation = kernel
        self.layers = (weights,) if isinstance(weights, Int8Weights) else tuple(weights)
        self.norm = norm
        self.geglu = geglu
        self.tile = tile
        self.device = self.layers[0].values.device
        self._cache: PlanCache[_Plan] = PlanCache()

    @staticmethod
    def can_fuse(layers: Sequence[Int8Weights], norm: Norm | None, geglu: bool) -> bool:
        """Whether these layers can run as one, with an addend and these extras. Waits for the GPU."""
        first = layers[0]
        if first.out_features % (2 * VECTOR if geglu else VECTOR) or (
            norm and len(norm.weight) != first.in_features
        ):
            return False
        return all(_kind(other) == _kind(first) and _smooth_alike(other, first) for other in layers[1:])

    def fuse(
        self,
        dtype: torch.dtype,
        others: Sequence[Any] = (),
        norm: nn.Module | None = None,
        gate: str | None = None,
        **unknown: Any,
    ) -> LinearRunner | None:
        """This layer with the steps around it, as docs/fusion.md describes them."""
        described = Norm.of(norm, dtype, self.device) if isinstance(norm, nn.LayerNorm) else None
        if unknown or (norm and not described) or (gate and (gate != "gelu" or others)):
            return None
        if not all(isinstance(other, LinearRunner) for other in others):
            return None
        layers = [runner.layers[0] for runner in (self, *others)]
        if not self.can_fuse(layers, described, bool(gate)):
            return None
        return LinearRunner(layers, self.implementation, described, bool(gate))

    def __call__(self, x: torch.Tensor, addend: torch.Tensor | None = None) -> torch.Tensor:
        key = (x.shape, x.dtype, addend is None)
        plan = self._cache.plans.get(key) or self._cache.add(key, _Plan(self, x, addend is not None))
        return plan.run(x, addend)

    def problem(self, tokens: int, dtype: torch.dtype, addend: bool = False) -> Problem:
        weights = self.layers[0]
        return Problem(
            tokens=tokens,
            channels=weights.out_features // (2 if self.geglu else 1),
            features=weights.in_features,
            sparse=weights.sparse,
            dtype=dtype,
            bias_dtype=dtype if weights.bias is None else weights.bias.dtype,
            layers=len(self.layers),
            smooth=weights.input_scale is not None,
            layer_norm=self.norm is not None,
            geglu=self.geglu,
            addend=addend,
        )


def _kind(weights: Int8Weights) -> tuple[object, ...]:
    bias_dtype = None if weights.bias is None else weights.bias.dtype
    return weights.in_features, weights.out_features, weights.sparse, weights.values.device, bias_dtype


def _smooth_alike(a: Int8Weights, b: Int8Weights) -> bool:
    if a.input_scale is None or b.input_scale is None:
        return a.input_scale is b.input_scale
    return torch.equal(a.input_scale, b.input_scale)


class _Plan:
    """The launches for one input shape, with everything but the addresses filled in."""

    def __init__(self, runner: LinearRunner, x: torch.Tensor, addend: bool) -> None:
        weights = runner.layers[0]
        if x.shape[-1] != weights.in_features:
            raise ValueError(f"this layer takes {weights.in_features} features, not {x.shape[-1]}")
        problem = runner.problem(x.numel() // weights.in_features, x.dtype, addend)
        tile = runner.tile or choose_tile(problem, runner.implementation, device_info(x.device))
        self._gemm = prepare_gemm(problem, runner.layers, tile)
        self._output, *self._other_outputs = self._gemm.outputs
        self._output_bytes = problem.tokens * problem.channels * x.dtype.itemsize
        stacking = (problem.layers,) if self._other_outputs else ()
        self._output_shape = (*stacking, *x.shape[:-1], problem.channels)

        self._quantize = None if tile.own_codes else _quantize_launch(problem, x.device)
        self._rows = self._quantize.params.rows if self._quantize else self._gemm.fields.rows
        _describe_rows(self._rows, problem, weights, runner.norm)
        self._code_bytes = problem.tokens * problem.tap_features
        self._scratch_shape = ((self._code_bytes + 4 * problem.tokens) // x.dtype.itemsize,)

    def run(self, x: torch.Tensor, addend: torch.Tensor | None) -> torch.Tensor:
        self._rows.data = x.data_ptr()
        if quantize := self._quantize:
            # Freed on return, which is safe: the allocator reuses it only in this stream's order.
            scratch = x.new_empty(self._scratch_shape)
            quantize.params.codes = codes = scratch.data_ptr()
            quantize.params.scales = scales = codes + self._code_bytes
            quantize()
            self._gemm.read_codes(codes, scales)
        result = x.new_empty(self._output_shape)
        self._output.data = address = result.data_ptr()
        for output in self._other_outputs:
            output.data = address = address + self._output_bytes
        if addend is not None:
            self._output.addend = addend.data_ptr()
        self._gemm.launch()
        return result


def _quantize_launch(problem: Problem, device: torch.device) -> Launch:
    row_threads = row_share(problem).threads
    threads = max(row_threads, _MIN_BLOCK_THREADS)
    kernel = load_kernel(quantize_rows_spec(problem), device)
    blocks = ceil_div(problem.tokens, threads // row_threads)
    return Launch(kernel, QuantizeRowsParams, blocks, threads, overlap=True)


def _describe_rows(rows: Any, problem: Problem, weights: Int8Weights, norm: Norm | None) -> None:
    rows.count, rows.features, rows.padded_features = problem.tokens, problem.features, problem.tap_features
    rows.input_scale = address_of(weights.input_scale)
    if norm:
        rows.norm_weight, rows.norm_bias = norm.weight.data_ptr(), norm.bias.data_ptr()
        rows.norm_epsilon = norm.epsilon
