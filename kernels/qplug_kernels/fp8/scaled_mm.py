"""Runs an FP8 layer on the tensor cores: one launch of `quantize.cu`, then `torch._scaled_mm`.

A layer whose sizes are not multiples of 16 pays for a padded copy of its input or output. What is done here
for Ada, Blackwell and CUDA before 12.9 was read from torch's source, and has not been run there.
"""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.fp8.reference import FP8, MIN_CAPABILITY, Fp8Weights
from qplug_kernels.runtime import ELEMENT_TYPES, KernelSpec, Launch, PlanCache, gpu_obstacle, load_kernel
from qplug_kernels.runtime.params import ceil_div, integers, pointers, structure

_CHUNK_ELEMENTS = 8
_MAX_THREADS = 1024
# Four 16-byte loads in flight for each thread fill the memory bus.
_MIN_CHUNKS = 4

_Params = structure("Params", pointers("input values scales"), integers("row_chunks"))
_launches: PlanCache[Launch] = PlanCache()


def runs_kernels(device: torch.device) -> bool:
    return gpu_obstacle(device, MIN_CAPABILITY) is None


def kernel_spec(dtype: torch.dtype, chunks: int = _MIN_CHUNKS) -> KernelSpec:
    source = Path(__file__).with_name("quantize.cu")
    return KernelSpec.of(source, "quantize", ELEMENT=ELEMENT_TYPES[dtype], CHUNKS=chunks)


def quantize_on_gpu(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Do what `quantize_rows` does, for a contiguous, 16-byte aligned [M, K] with K a multiple of 8."""
    key = (rows.shape, rows.dtype, rows.device)
    launch = _launches.plans.get(key) or _launches.add(key, _plan(rows))
    values = torch.empty_like(rows, dtype=FP8)
    scales = rows.new_empty((rows.shape[0], 1), dtype=torch.float32)
    params = launch.params
    params.input, params.values, params.scales = rows.data_ptr(), values.data_ptr(), scales.data_ptr()
    launch()
    return values, scales


def _plan(rows: Tensor) -> Launch:
    row_chunks = rows.shape[1] // _CHUNK_ELEMENTS
    chunks = max(_MIN_CHUNKS, ceil_div(row_chunks, _MAX_THREADS))
    warps = ceil_div(row_chunks, 32 * chunks)
    kernel = load_kernel(kernel_spec(rows.dtype, chunks), rows.device)
    launch = Launch(kernel, _Params, grid=rows.shape[0], block=32 * warps)
    launch.params.row_chunks = row_chunks
    return launch


class ScaledMmRunner:
    implementation = "torch._scaled_mm"

    def __init__(self, weights: Fp8Weights) -> None:
        self.weights = weights
        self.matrix = weights.values.view(FP8).T
        self.scale = weights.scale[None]
        self.input_padding = weights.values.shape[1] - weights.in_features
        self.output_padding = weights.values.shape[0] - weights.out_features
        self.rows_without_fast_sums: set[int] = set()
        # Without a bias, torch's CUTLASS kernels write BF16 bits into an FP16 output. They run on Ada, on
        # Blackwell, and on Hopper before CUDA 12.9.
        self.zero_bias = (
            torch.zeros_like(weights.scale, dtype=torch.float16) if weights.bias is None else None
        )

    def __call__(self, input: Tensor) -> Tensor:
        rows = input.view(-1, self.weights.in_features)
        if self.input_padding:
            rows = functional.pad(rows, (0, self.input_padding))
        values, scales = quantize_on_gpu(rows)
        # With row-wise scales, only the 16-bit outputs work on every GPU, and the bias must be of their type.
        dtype = torch.bfloat16 if input.dtype == torch.float32 else input.dtype
        bias = self.weights.bias
        if bias is None:
            bias = self.zero_bias if dtype == torch.float16 else None
        elif self.output_padding or bias.dtype != dtype:
            bias = functional.pad(bias.to(dtype), (0, self.output_padding))
        output = self._multiply(values, scales, bias, dtype)
        if self.output_padding or dtype != input.dtype:
            output = output[:, : self.weights.out_features].to(input.dtype).contiguous()
        return output.view(*input.shape[:-1], -1)

    def _multiply(self, values: Tensor, scales: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        operands = (values, self.matrix, scales, self.scale, bias)
        if values.shape[0] not in self.rows_without_fast_sums:
            try:
                return torch._scaled_mm(*operands, out_dtype=dtype, use_fast_accum=True)
            except RuntimeError as error:
                # For few rows and many features, cuBLAS has no kernel with both a bias and fast accumulation.
                if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
                    raise
                self.rows_without_fast_sums.add(values.shape[0])
        return torch._scaled_mm(*operands, out_dtype=dtype)
