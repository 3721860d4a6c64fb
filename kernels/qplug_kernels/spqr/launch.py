"""Runs a packed SpQR layer on a GPU of compute capability 8.0 or later.

Beside the stored tensors, a runner holds 6 bytes for each input feature and 4 for each output. A result is
the same from run to run.
"""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.runtime import ELEMENT_TYPES, KernelSpec, Launch, PlanCache, device_info, load_kernel
from qplug_kernels.runtime.params import integers, pointers, structure
from qplug_kernels.spqr.geometry import MatvecGeometry, choose_geometry
from qplug_kernels.spqr.packing import TILE, Layout, PackedWeight

_SOURCES = Path(__file__).with_name("cuda")
# The order in which `center_group` in matvec.cu yields the columns of a group.
_COLUMN_ORDER = (0, 4, 10, 14, 11, 15, 1, 7, 2, 8, 3, 9, 5, 12, 6, 13)
_SLOTS = tuple(_COLUMN_ORDER.index(column) for column in range(TILE))
_DECODE_THREADS = 32 * TILE
_ALIGNMENT = 16
# The input elements in one 16-byte load.
_CHUNK = 8

_Input = structure("Input", pointers("values slots"), integers("rows chunks staged_stride"))
_MatvecParams = structure(
    "MatvecParams",
    pointers("dense_weights row_offsets col_vals bias output"),
    [("input", _Input)],
    integers("out_features bands band_tiles slice_tiles"),
)
_DecodeParams = structure(
    "DecodeParams", pointers("dense_weights row_offsets col_vals weight"), integers("band_tiles")
)


def matvec_spec(dtype: torch.dtype, block_rows: int, layout: Layout) -> KernelSpec:
    return KernelSpec.of(
        _SOURCES / "matvec.cu",
        "matvec",
        ELEMENT=ELEMENT_TYPES[dtype],
        ROWS=block_rows,
        PTCSR=layout == "ptcsr",
        SLOT_DIGITS=hex(sum(slot << 4 * column for column, slot in enumerate(_SLOTS))),
    )


def decode_spec(dtype: torch.dtype, layout: Layout) -> KernelSpec:
    return KernelSpec.of(
        _SOURCES / "decode.cu", "decode", ELEMENT=ELEMENT_TYPES[dtype], PTCSR=layout == "ptcsr"
    )


class CudaRunner:
    """A few rows of FP16 or BF16 take one fused launch. More rows, and FP32, decode the weight for a GEMM.

    The kernels trust the indices in `packed`: check tensors from a file with `check_packed` first.
    """

    implementation = "sm80"

    def __init__(self, packed: PackedWeight, bias: Tensor | None) -> None:
        stored = packed.tensors()
        aligned = {name: t.clone() if t.data_ptr() % _ALIGNMENT else t for name, t in stored.items()}
        self._packed = PackedWeight.from_tensors(packed.out_features, packed.in_features, aligned)
        self._bias = bias
        self._padding = packed.columns - packed.in_features
        self._matvecs: PlanCache[Launch] = PlanCache()
        self._decoders: PlanCache[Launch] = PlanCache()

        permutation = packed.permutation()
        stored_columns = permutation.argsort()
        slots = torch.tensor(_SLOTS, device=packed.device)[stored_columns % TILE]
        self._input_slots = (stored_columns // TILE * TILE + slots).short()
        self._permutation = None if packed.in_perm is None else permutation.int()
        self._float_bias = torch.zeros(packed.rows, device=packed.device, dtype=torch.float32)
        if bias is not None:
            self._float_bias[: len(bias)] = bias
        copies = [self._input_slots, self._permutation, self._float_bias]
        copies += [tensor for name, tensor in aligned.items() if tensor is not stored[name]]
        self.extra_bytes = sum(tensor.nbytes for tensor in copies if tensor is not None)

        # An overlapping launch reads all of these before it waits for the kernel in front of it.
        torch.cuda.current_stream(packed.device).synchronize()

    def __call__(self, input: Tensor) -> Tensor:
        packed = self._packed
        if self._padding:
            input = functional.pad(input, (0, self._padding))
        shape = input.shape
        key = (input.numel() // shape[-1], input.dtype)
        launch = self._matvecs.plans.get(key)
        if launch is None:
            rows, dtype = key
            geometry = choose_geometry(packed.rows, packed.columns, rows, device_info(packed.device))
            if geometry is None or dtype == torch.float32:
                return self._decode_and_multiply(input)
            launch = self._matvecs.add(key, self._plan_matvec(geometry, rows, dtype))
        output = input.new_empty((*shape[:-1], packed.out_features))
        launch.params.input.values = input.data_ptr()
        launch.params.output = output.data_ptr()
        launch()
        return output

    def decode_stored(self, dtype: torch.dtype) -> Tensor:
        """Decode the weight to [rows, columns], with its columns in stored order."""
        packed = self._packed
        launch = self._decoders.plans.get(dtype) or self._decoders.add(dtype, self._plan_decode(dtype))
        weight = torch.empty(packed.rows, packed.columns, dtype=dtype, device=packed.device)
        launch.params.weight = weight.data_ptr()
        launch()
        return weight

    def _decode_and_multiply(self, input: Tensor) -> Tensor:
        weight = self.decode_stored(input.dtype)[: self._packed.out_features]
        if self._permutation is not None:
            input = input.index_select(-1, self._permutation)
        return functional.linear(input, weight, None if self._bias is None else self._bias.to(input.dtype))

    def _plan_matvec(self, geometry: MatvecGeometry, input_rows: int, dtype: torch.dtype) -> Launch:
        packed = self._packed
        kernel = load_kernel(matvec_spec(dtype, geometry.block_rows, packed.layout), packed.device)
        launch = Launch(
            kernel, _MatvecParams, geometry.grid, geometry.block, geometry.shared_bytes, overlap=True
        )
        params = self._point_at_weight(launch).params
        params.bias = self._float_bias.data_ptr()
        params.input = _Input(
            None, self._input_slots.data_ptr(), input_rows, packed.columns // _CHUNK, geometry.staged_stride
        )
        params.out_features = packed.out_features
        params.bands = packed.rows // TILE
        params.slice_tiles = geometry.slice_tiles
        return launch

    def _plan_decode(self, dtype: torch.dtype) -> Launch:
        packed = self._packed
        kernel = load_kernel(decode_spec(dtype, packed.layout), packed.device)
        return self._point_at_weight(Launch(kernel, _DecodeParams, packed.rows // TILE, _DECODE_THREADS))

    def _point_at_weight(self, launch: Launch) -> Launch:
        packed, params = self._packed, launch.params
        params.dense_weights = packed.dense_weights.data_ptr()
        params.row_offsets = packed.row_offsets.data_ptr()
        params.col_vals = packed.col_vals.data_ptr()
        params.band_tiles = packed.columns // TILE
        return launch
