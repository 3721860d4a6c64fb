"""One projection of all of a block's experts, as a table of addresses on the GPU.

The experts stay where their layers keep them, so nothing is copied, and a shared expert can join them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from qplug_kernels.experts.gates import CLAMPED
from qplug_kernels.experts.terms import Matrix, Storage
from qplug_kernels.runtime import ELEMENT_TYPES
from qplug_kernels.runtime.params import integers, pointers, structure
from qplug_kernels.weight_only.layout import BAND

SOURCES = Path(__file__).with_name("cuda")
ProjectionField = structure("Projection", pointers("table"), integers("experts channels features row_bytes"))


class Projection:
    """Each expert has one matrix, or with a gate of two sources it may have one for each.

    Raises `ValueError` with the reason unless the kernels can read them all in one way.
    """

    def __init__(self, experts: Sequence[Sequence[Matrix]], gate: str | None, dtype: torch.dtype) -> None:
        self.gate, self.dtype, self.experts = gate, dtype, len(experts)
        self.sources = 1 if gate in (None, CLAMPED) else 2
        first = experts[0][0]
        self.device, self._held = first.codes.device, list[Tensor]()
        self._ones = first.codes.new_ones(first.storage.features, dtype=torch.float32)
        entries = [
            entry
            for own in experts
            for matrix in own
            for entry in self._entries(matrix, self.sources // len(own))
        ]
        self.storage = storage = entries[0][0]
        if len(entries) != self.experts * self.sources or any(each != storage for each, _ in entries):
            raise ValueError("its experts differ in their sizes or their formats")
        factors = [[self._input_scale(matrix) for matrix in own] for own in experts if len(own) > 1]
        if not all(torch.equal(*pair) for pair in factors):
            raise ValueError("the gates and the values of an expert are not smoothed alike")
        if storage.features % 8 or storage.channels % 8:
            raise ValueError("8 does not divide the widths of its experts")
        self.outputs = storage.channels // (2 if gate == CLAMPED else 1)
        self._held.append(table := torch.tensor([addresses for _, addresses in entries], device=self.device))
        self.field = ProjectionField(
            table.data_ptr(), self.experts, storage.channels, storage.features, storage.row_bytes
        )
        macros: dict[str, str | int] = {
            **(storage.unpacking.macros() if storage.unpacking else {}),
            "ROW_SCALES": storage.has_row_scales,
            "ELEMENT": ELEMENT_TYPES[dtype],
            "KIND": storage.kind,
            "GATE": "SILU" if gate == CLAMPED else (gate or "no_gate").upper(),
            "CLAMPED": gate == CLAMPED,
            "ROTATES": storage.rotates,
        }
        self.macros = tuple(macros.items())

    def _input_scale(self, matrix: Matrix) -> Tensor:
        return self._ones if matrix.input_scale is None else matrix.input_scale

    def _entries(self, matrix: Matrix, parts: int) -> list[tuple[Storage, list[int]]]:
        """The addresses of `Weights` in `bands.cuh`, for each of the matrix's equal runs of channels."""
        storage, codes = matrix.storage, matrix.codes
        is_float = matrix.scales is None and matrix.row_scales is None
        if codes.device != self.device or (is_float and codes.dtype != self.dtype):
            raise ValueError("its experts differ from their input in device or dtype")
        if parts != 1 and storage.channels % (2 * BAND):
            raise ValueError(f"{BAND} does not divide the width of its experts")
        bias = None if matrix.bias is None else matrix.bias.detach().to(self.dtype)
        # The last one pads the entry to a multiple of 16 bytes.
        tensors = (codes, matrix.scales, matrix.row_scales, bias, self._input_scale(matrix), None)
        if any(each is not None and each.data_ptr() % 16 for each in tensors):
            raise ValueError("the tensors of its experts are not aligned to 16 bytes")
        self._held += [each for each in tensors if each is not None]
        # Part p starts p / parts of this many bytes in.
        spans = [0 if each is None else each.nbytes for each in tensors[:4]] + [0, 0]
        if storage.kind == "TransposedBand":
            spans[0] = storage.row_bytes
        starts = [0 if each is None else each.data_ptr() for each in tensors]
        own = storage if parts == 1 else replace(storage, channels=storage.channels // 2)
        return [
            (own, [start + span * part // parts for start, span in zip(starts, spans, strict=True)])
            for part in range(parts)
        ]
