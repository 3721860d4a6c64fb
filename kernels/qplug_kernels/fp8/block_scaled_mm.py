"""Runs a block-FP8 layer on Hopper: one launch of `quantize.cu`, then cuBLAS through `torch._scaled_mm`."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.fp8.blocks import BLOCK, BlockReferenceRunner, BlockWeights
from qplug_kernels.fp8.reference import ALIGNMENT, FP8, Fp8Weights
from qplug_kernels.fp8.scaled_mm import ScaledMmRunner
from qplug_kernels.runtime import ELEMENT_TYPES, KernelSpec, Launch, PlanCache, gpu_obstacle, load_kernel
from qplug_kernels.runtime.params import integers, pointers, structure

HOPPER = (9, 0)
MIN_CUDA = (12, 9)
_CHUNK_ELEMENTS = 8
# A multiple of ALIGNMENT rows of whole groups fills a whole number of such blocks of threads.
_THREADS = ALIGNMENT * BLOCK // _CHUNK_ELEMENTS

_Params = structure("GroupParams", pointers("input values scales"), integers("row_chunks rows padded_rows"))
_launches: PlanCache[Launch] = PlanCache()


def block_obstacle(device: torch.device) -> str | None:
    """Say in a few words why cuBLAS has no product with FP32 scales for blocks here, or give `None`."""
    if reason := gpu_obstacle(device, HOPPER):
        return reason
    version = tuple(map(int, str(torch.version.cuda).split(".")[:2]))
    is_served = torch.cuda.get_device_capability(device) == HOPPER and version >= MIN_CUDA
    return (
        None if is_served else "block scales need compute capability 9.0 and a torch for CUDA 12.9 or later"
    )


def block_runner(weights: BlockWeights) -> BlockScaledMmRunner | ScaledMmRunner | BlockReferenceRunner:
    device = weights.values.device
    if device.type in ("cpu", "meta"):
        return BlockReferenceRunner(weights)
    if reason := block_obstacle(device):
        return BlockReferenceRunner(weights, f"reference ({reason})")
    if weights.in_features > BLOCK:
        return BlockScaledMmRunner(weights)
    # torch takes a single group for a row's scale, and that product has rules of its own.
    scale = weights.row_scales().flatten()
    return ScaledMmRunner(
        Fp8Weights(weights.values, scale, weights.bias, weights.in_features, weights.out_features)
    )


def group_kernel_spec(dtype: torch.dtype) -> KernelSpec:
    source = Path(__file__).with_name("quantize.cu")
    return KernelSpec.of(source, "quantize_groups", ELEMENT=ELEMENT_TYPES[dtype], CHUNKS=1)


def quantize_groups_on_gpu(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Do what `quantize_groups` does, for a contiguous, 16-byte aligned [M, Kp].

    As cuBLAS wants them, the rows are padded to ALIGNMENT with zeros, and the scales are column-major.
    """
    key = (rows.shape, rows.dtype, rows.device)
    launch = _launches.plans.get(key) or _launches.add(key, _plan(rows))
    params, features = launch.params, rows.shape[1]
    values = rows.new_empty((params.padded_rows, features), dtype=FP8)
    scales = rows.new_empty((features // BLOCK, params.padded_rows), dtype=torch.float32)
    params.input, params.values, params.scales = rows.data_ptr(), values.data_ptr(), scales.data_ptr()
    launch()
    return values, scales.T


def _plan(rows: Tensor) -> Launch:
    row_chunks, padded_rows = rows.shape[1] // _CHUNK_ELEMENTS, len(rows) + -len(rows) % ALIGNMENT
    kernel = load_kernel(group_kernel_spec(rows.dtype), rows.device)
    launch = Launch(kernel, _Params, grid=padded_rows * row_chunks // _THREADS, block=_THREADS)
    launch.params.row_chunks, launch.params.rows, launch.params.padded_rows = (
        row_chunks,
        len(rows),
        padded_rows,
    )
    return launch


class BlockScaledMmRunner:
    implementation = "torch._scaled_mm"

    def __init__(self, weights: BlockWeights) -> None:
        self.weights = weights
        self.matrix = weights.values.view(FP8).T
        # cuBLAS reads a block's scales in fours, and releases of torch disagree on how to pad them. Other
        # layers get a scale for each row, which is the same product for 3% more bytes.
        is_whole = (
            weights.shares_rows and len(weights.values) % BLOCK == 0 and weights.scale.shape[1] % 4 == 0
        )
        self.scale = weights.scale.T if is_whole else weights.row_scales().T.contiguous()

    def __call__(self, input: Tensor) -> Tensor:
        weights = self.weights
        rows = input.view(-1, weights.in_features)
        if padding := -weights.in_features % BLOCK:
            rows = functional.pad(rows, (0, padding))
        values, scales = quantize_groups_on_gpu(rows)
        dtype = torch.bfloat16 if input.dtype == torch.bfloat16 else torch.float32
        output = torch._scaled_mm(values, self.matrix, scales, self.scale, out_dtype=dtype)
        output = output[: len(rows), : weights.out_features]
        if weights.bias is not None:
            output = output + weights.bias
        return output.to(input.dtype).contiguous().view(*input.shape[:-1], -1)
