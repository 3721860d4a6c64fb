"""Runs linear layers: one GEMM, after a quantize pass unless the GEMM does that itself, or a matvec."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qplug_kernels.int8.cuda import matvec
from qplug_kernels.int8.cuda.cost_model import choose_tile
from qplug_kernels.int8.cuda.gemm import prepare_gemm
from qplug_kernels.int8.cuda.norms import Norm
from qplug_kernels.int8.cuda.params import QuantizeRowsParams
from qplug_kernels.int8.cuda.problem import VECTOR, Problem, RowShare
from qplug_kernels.int8.cuda.tiles import Tile
from qplug_kernels.int8.weights import Int8Weights, aligned
from qplug_kernels.runtime import KernelSpec, Launch, PlanCache, device_info, load_kernel
from qplug_kernels.runtime.params import address_of, ceil_div, next_power_of_two
from qplug_kernels.steps import FusingRunner, Steps

_MAX_ROW_THREADS = 512
_MIN_BLOCK_THREADS = 128


def row_share(problem: Problem) -> RowShare:
    """Few rows finish soonest if spread thin. Many need more loads in flight in each thread."""
    vectors = 5 if problem.tokens * problem.features > 2**20 else 2
    threads = next_power_of_two(ceil_div(problem.tap_features, VECTOR * vectors))
    return RowShare.among(min(max(threads, problem.least_row_threads), _MAX_ROW_THREADS), problem.features)


def quantize_rows_spec(problem: Problem) -> KernelSpec:
    share = row_share(problem)
    macros = problem.row_macros(share) | {"BLOCK_THREADS": max(share.threads, _MIN_BLOCK_THREADS)}
    return KernelSpec(Path(__file__).with_name("quantize_rows.cu"), "quantize_rows", tuple(macros.items()))


class LinearRunner(FusingRunner):
    """Maps a contiguous, 16-byte aligned [..., K] tensor with at least one row to [..., N] of its dtype.

    The rest is for fused blocks in a 16-bit dtype; see `can_fuse`:

    weights: several layers that round their input alike give a list of outputs.
    norm: a LayerNorm or an RMSNorm to apply first.
    geglu: gives `values * gelu(gates)` of the two halves of the outputs, [..., N / 2].
    glu: gives `glu(gates) * values` of two layers, or of the two halves of one, with the gates first.
    addend (of a call): a tensor like the output, added to it.
    gain (of a call): [1, N], or [batch, N] with rows that are 16-byte aligned, to multiply by before that.

    `tile` overrides the cost model.
    """

    known_steps = frozenset({"others", "norm", "gate", "glu", "gain", "codes"})

    def __init__(
        self,
        weights: Int8Weights | Sequence[Int8Weights],
        kernel: str,
        norm: Norm | None = None,
        geglu: bool = False,
        tile: Tile | None = None,
        glu: str | None = None,
    ) -> None:
        self.implementation = kernel
        self.layers = (weights,) if isinstance(weights, Int8Weights) else tuple(weights)
        self.norm = norm
        self.gate = "gelu" if geglu else glu
        self.gates_first = not geglu
        self.tile = tile
        self.device = self.layers[0].values.device
        self._cache: PlanCache[Callable[..., Any]] = PlanCache()

    @staticmethod
    def can_fuse(layers: Sequence[Int8Weights], norm: Norm | None, gated: bool) -> bool:
        """Whether these layers can run as one, with an addend and these extras. Waits for the GPU."""
        first, widths = layers[0], [weights.out_features for weights in layers]
        if gated:
            widths = [widths[0] // 2, widths[0] - widths[0] // 2] if len(layers) == 1 else widths
        if any(width % VECTOR for width in widths) or (gated and widths != [widths[0]] * 2):
            return False
        if norm and len(norm.weight) != first.in_features:
            return False
        return all(_kind(other) == _kind(first) and _smooth_alike(other, first) for other in layers[1:])

    def fuse_steps(self, dtype: torch.dtype, steps: Steps) -> LinearRunner | CodeProduct | None:
        norm, gate, glu, others = steps.norm, steps.gate, steps.glu, steps.others
        described = None if isinstance(norm, nn.GroupNorm) else Norm.of(norm, dtype, self.device)
        if (norm and (steps.codes or not described)) or (gate and (gate != "gelu" or others or glu)):
            return None
        if not all(isinstance(other, LinearRunner) for other in others):
            return None
        layers = [runner.layers[0] for runner in (self, *others)]
        if not self.can_fuse(layers, described, bool(gate or glu)):
            return None
        runner = LinearRunner(layers, self.implementation, described, bool(gate), glu=glu)
        return CodeProduct(runner, dtype) if steps.codes else runner

    def __call__(
        self, x: torch.Tensor, addend: torch.Tensor | None = None, gain: torch.Tensor | None = None
    ) -> Any:
        key = (x.shape, x.dtype, addend is None, gain is None)
        plan = self._cache.plans.get(key) or self._cache.add(key, self._plan(*key))
        return plan(x, addend, gain)

    def _plan(
        self, shape: torch.Size, dtype: torch.dtype, no_addend: bool, no_gain: bool
    ) -> Callable[..., Any]:
        problem = replace(self.problem(shape[:-1].numel(), dtype, not no_addend), gain=not no_gain)
        is_free = self.tile is None and self.gates_first and shape[-1] == problem.features
        fitted = matvec.fitting(problem, device_info(self.device)) if is_free else None
        if not (product := fitted and matvec.prepare(fitted, self.layers, self.norm)):
            return _Plan(self, shape, dtype, no_addend, no_gain, rounded=False).run

        def run(x: torch.Tensor, addend: torch.Tensor | None, _: None) -> Any:
            outputs = product(x, addend)
            return outputs if len(outputs) > 1 else outputs[0]

        return run

    def problem(self, tokens: int, dtype: torch.dtype, addend: bool = False) -> Problem:
        weights, widths = self.layers[0], [layer.out_features for layer in self.layers]
        channels, *other_channels = [sum(widths) // 2] if self.gate else widths
        return Problem(
            tokens=tokens,
            channels=channels,
            features=weights.in_features,
            sparse=weights.sparse,
            dtype=dtype,
            bias_dtype=dtype if weights.bias is None else weights.bias.dtype,
            other_channels=tuple(other_channels),
            smooth=weights.input_scale is not None,
            norm="NO_NORM" if self.norm is None else "RMS_NORM" if self.norm.bias is None else "LAYER_NORM",
            gate=self.gate,
            addend=addend,
            rotate=weights.rotated,
        )


class CodeProduct:
    """The product alone, for a caller that rounds the input as `input_scale` and `rotated` say.

    It maps int8 codes [..., K rounded up to 64] and their float32 scales, one for each row, to `dtype`.
    """

    def __init__(self, runner: LinearRunner, dtype: torch.dtype) -> None:
        self._runner, self._dtype = runner, dtype
        self.input_scale, self.rotated = runner.layers[0].input_scale, runner.layers[0].rotated
        self._cache: PlanCache[_Plan] = PlanCache()

    def __call__(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        addend: torch.Tensor | None = None,
        gain: torch.Tensor | None = None,
    ) -> Any:
        key = (codes.shape, self._dtype, addend is None, gain is None)
        plan = self._cache.plans.get(key) or self._cache.add(key, _Plan(self._runner, *key, rounded=True))
        plan.gemm.read_codes(codes.data_ptr(), scales.data_ptr())
        return plan.multiply(codes, addend, gain)


def _kind(weights: Int8Weights) -> tuple[object, ...]:
    bias_dtype = None if weights.bias is None else weights.bias.dtype
    return weights.in_features, weights.sparse, weights.rotated, weights.values.device, bias_dtype


def _smooth_alike(a: Int8Weights, b: Int8Weights) -> bool:
    if a.input_scale is None or b.input_scale is None:
        return a.input_scale is b.input_scale
    return torch.equal(a.input_scale, b.input_scale)


class _Plan:
    """The launches for one input shape, with everything but the addresses filled in."""

    def __init__(
        self,
        runner: LinearRunner,
        shape: torch.Size,
        dtype: torch.dtype,
        no_addend: bool,
        no_gain: bool,
        rounded: bool,
    ) -> None:
        weights = runner.layers[0]
        if shape[-1] != (features := aligned(weights.in_features) if rounded else weights.in_features):
            raise ValueError(f"this layer takes {features} features, not {shape[-1]}")
        problem = runner.problem(shape[:-1].numel(), dtype, not no_addend)
        problem = replace(problem, gain=not no_gain, rounded=rounded)
        self._dtype, self._tokens = dtype, problem.tokens
        tile = runner.tile or choose_tile(problem, runner.implementation, device_info(runner.device))
        # A gate's values come first in the kernel, and one layer may hold both them and the gates.
        layers = (runner.layers[-1], weights) if runner.gate else runner.layers
        self.gemm = prepare_gemm(problem, layers, tile)
        if runner.gate and len(runner.layers) == 1:
            self.gemm.skip_rows(0 if runner.gates_first else 1, weights, problem.channels)
        self._output, *self._other_outputs = self.gemm.outputs[: len(problem.widths)]
        self._output_shape, *self._other_shapes = ((*shape[:-1], width) for width in problem.widths)

        self._quantize = None if tile.own_codes or rounded else _quantize_launch(problem, runner.device)
        self._rows = self._quantize.params.rows if self._quantize else self.gemm.fields.rows
        _describe_rows(self._rows, problem, weights, runner.norm)
        self._code_bytes = problem.tokens * problem.tap_features
        self._scratch_shape = ((self._code_bytes + 4 * problem.tokens) // dtype.itemsize,)

    def run(self, x: torch.Tensor, addend: torch.Tensor | None, gain: torch.Tensor | None) -> Any:
        self._rows.data = x.data_ptr()
        if quantize := self._quantize:
            # Freed on return, which is safe: the allocator reuses it only in this stream's order.
            scratch = x.new_empty(self._scratch_shape)
            quantize.params.codes = codes = scratch.data_ptr()
            quantize.params.scales = scales = codes + self._code_bytes
            quantize()
            self.gemm.read_codes(codes, scales)
        return self.multiply(x, addend, gain)

    def multiply(self, x: torch.Tensor, addend: torch.Tensor | None, gain: torch.Tensor | None) -> Any:
        """One output, or a list of them. `x` gives only the device."""
        result = x.new_empty(self._output_shape, dtype=self._dtype)
        self._output.data = result.data_ptr()
        if addend is not None:
            self._output.addend = addend.data_ptr()
        if gain is not None:
            self._output.shared, self._output.shared_stride = gain.data_ptr(), gain.stride(0)
            self._output.shared_span = self._tokens // len(gain)
        if not self._other_outputs:
            self.gemm.launch()
            return result
        others = [result.new_empty(shape) for shape in self._other_shapes]
        for output, other in zip(self._other_outputs, others, strict=True):
            output.data = other.data_ptr()
        self.gemm.launch()
        return [result, *others]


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
        rows.norm_weight, rows.norm_bias = norm.weight.data_ptr(), address_of(norm.bias)
        rows.norm_epsilon = norm.epsilon
