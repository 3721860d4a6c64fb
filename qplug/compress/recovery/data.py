"""The batches that a recovery trains on, and those that it keeps aside to check on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from qplug.errors import UsageError
from qplug.inputs.batches import map_tensors
from qplug.measure.outputs import tensors_in

Item = TypeVar("Item")

_HELD_OUT_SHARE = 8


@dataclass(frozen=True)
class Data:
    """A step adds up `per_step` batches. Each holds `samples` times the batch that memory was probed with."""

    training: Sequence[Any]
    held_out: Sequence[Any]
    source: str
    per_step: int = 1
    samples: int = 1


def given_data(batches: Sequence[Any]) -> Data:
    """The caller's batches as they are, of which every eighth is held out. A lone one is cut up by rows."""
    if len(batches) == 1:
        batches = _by_rows(batches[0])
    aside = range(min(_HELD_OUT_SHARE, len(batches)) // 2, len(batches), _HELD_OUT_SHARE)
    training = [batch for index, batch in enumerate(batches) if index not in aside]
    count = f"{len(training)} calibration batch{'es' if len(training) > 1 else ''}"
    return Data(training, [batches[index] for index in aside], count)


def _by_rows(batch: Any) -> list[Any]:
    lengths = {len(tensor) for tensor in tensors_in(batch) if tensor.ndim}
    if len(lengths) != 1 or min(lengths) < 2:
        raise UsageError(
            "recover= checks on inputs that it did not train on; give two calibration batches or more"
        )
    count = min(_HELD_OUT_SHARE, *lengths)

    def part(index: int) -> Any:
        return map_tensors(lambda tensor: tensor.tensor_split(count)[index] if tensor.ndim else tensor, batch)

    return [part(index) for index in range(count)]


def shuffled_steps(items: Sequence[Item], per_step: int, seed: int) -> Iterator[list[Item]]:
    """Each step's items, without end. All come once, in a seeded order, before any comes again."""
    generator = torch.Generator().manual_seed(seed)
    orders = (torch.randperm(len(items), generator=generator, device="cpu") for _ in itertools.count())
    stream = (items[index] for order in orders for index in order.tolist())
    while True:
        yield list(itertools.islice(stream, per_step))


def split_step(wanted: int, most: int) -> tuple[int, int]:
    """A step of about `wanted` rows as batches of at most `most`: their number, and the rows of each."""
    count = -(-wanted // most)
    return count, wanted // count
