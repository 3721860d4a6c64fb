"""Turns a weight's indices into the order of work that the kernels follow (see cuda/schedule.cuh).

A kernel that fetched a tile of activations for every stored block would be bound by L2, so a group of block
rows shares each fetch. Neighbouring rows form a group, unless their lengths are so uneven that dealing them
out by length shortens the longest group.
"""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from qplug_kernels.bsr.weight import BsrWeight

# A step is one word: its block column above this many bits, and a bit for each row of the group below.
MASK_BITS = 16
MAX_BLOCK_COLUMNS = 1 << (32 - MASK_BITS)
# Neighbouring rows often share columns, so they are parted only to shorten the longest group by this factor.
_WORTH_DEALING = 1.25


class ScheduleParams(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("rows", "first_blocks", "step_offsets", "steps", "bias")),
        *((name, ctypes.c_int) for name in ("groups", "band", "panels")),
    )


@dataclass(frozen=True)
class Schedule:
    """Block rows in groups that share their activations. All tensors are int32, on the CPU.

    rows: [groups, group size] block rows, the longest group first. Gaps hold the row after the last.
    first_blocks: [groups, group size], where each of those rows starts in the values.
    step_offsets: [groups + 1], where each group starts in `steps`.
    steps: a word for each group and each block column in which it has a block, by ascending column.
    block_counts: [groups], how many blocks each group has.
    """

    rows: Tensor
    first_blocks: Tensor
    step_offsets: Tensor
    steps: Tensor
    block_counts: Tensor

    def upload(self, bias: Tensor | None, block: int, device: torch.device) -> dict[str, Tensor]:
        """The tensors that `ScheduleParams` points at, by field. The [N] bias is put in the rows' order."""
        names = ("rows", "first_blocks", "step_offsets", "steps")
        tables: dict[str, Tensor] = {name: getattr(self, name).to(device) for name in names}
        padded = torch.zeros(self.rows.numel() + 1, block, dtype=torch.float32, device=device)
        if bias is not None:
            padded.view(-1)[: len(bias)] = bias.detach()
        return tables | {"bias": padded[tables["rows"]]}


def make_schedule(weight: BsrWeight, group_size: int) -> Schedule:
    row_count, column_count = weight.grid
    if column_count > MAX_BLOCK_COLUMNS:
        raise ValueError(f"the kernels take at most {MAX_BLOCK_COLUMNS} block columns; use a larger block")
    starts = weight.crow_indices.cpu()
    lengths = functional.pad(starts.diff(), (0, 1))
    rows = _group_rows(lengths, group_size)
    stored = starts.new_zeros(row_count + 1, column_count)
    stored[weight.row_indices().cpu(), weight.col_indices.cpu()] = 1
    masks = torch.stack([stored[rows[:, place]] << place for place in range(group_size)]).sum(0)
    used = masks != 0
    steps = used.nonzero()[:, 1] << MASK_BITS | masks[used]
    step_offsets = functional.pad(used.sum(1).cumsum(0), (1, 0))
    return Schedule(rows.int(), starts[rows], step_offsets.int(), steps.int(), lengths[rows].sum(1).int())


def _group_rows(lengths: Tensor, group_size: int) -> Tensor:
    """[groups, group size] rows. `lengths` counts each row's blocks, and ends in a 0 for the filler row."""
    filler = len(lengths) - 1
    padding = (0, -filler % group_size)
    longest_first = lengths[:filler].argsort(descending=True, stable=True)
    neighbours = functional.pad(longest_first.sort().values, padding, value=filler).view(-1, group_size)
    # Dealt like cards, back and forth, so that the group which got the longest row next gets the shortest.
    rounds = functional.pad(longest_first, padding, value=filler).view(group_size, -1).clone()
    rounds[1::2] = rounds[1::2].flip(1)
    dealt = rounds.T
    uneven = lengths[neighbours].sum(1).max() > _WORTH_DEALING * lengths[dealt].sum(1).max()
    groups = dealt if uneven else neighbours
    return groups[lengths[groups].sum(1).argsort(descending=True, stable=True)].contiguous()
