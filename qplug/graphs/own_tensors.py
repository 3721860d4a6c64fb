"""Finds the tensors of its own that a model updates in place, so that a discarded call leaves no trace."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from qplug.graphs.effects import has_same_bytes, parts_of
from qplug.layers.base import RUNNER_DTYPES, QuantizedLayer

# Of all copies together. Counters and statistics are far smaller than weights, and are copied first.
MAX_COPIED_BYTES = 1 << 28


class Undo:
    """Copies some tensors and a generator's state now, and puts them back when it is called."""

    def __init__(self, tensors: Sequence[Tensor], generator: torch.Generator | None = None) -> None:
        self.copies = [(tensor, tensor.detach().clone()) for tensor in tensors]
        self._random = generator and (generator, generator.get_state())

    def __call__(self) -> None:
        for tensor, before in self.copies:
            # A write would count as a new version, and not every tensor takes one.
            if not has_same_bytes(tensor, before):
                tensor.detach().copy_(before)
        if self._random:
            self._random[0].set_state(self._random[1])


class OwnTensors:
    """Remembers a model's parameters, buffers and tensors in plain attributes, before a call.

    torch counts no version for a write through `.data`, nor for that of a BatchNorm's kernel. So the values
    are compared too: those of the smallest tensors whole, and the others by the sums of their rows.
    """

    def __init__(
        self, model: nn.Module, generator: torch.Generator | None = None, *, parameters: bool = True
    ) -> None:
        found = (each for each in _writable(model) if parameters or not isinstance(each, nn.Parameter))
        tensors = sorted(dict.fromkeys(found), key=lambda each: each.nbytes)
        self._versions = {tensor: tensor._version for tensor in tensors}
        total = 0
        small = [each for each in tensors if (total := total + each.nbytes) <= MAX_COPIED_BYTES]
        self.restore = Undo(small, generator)
        self._sums = [(each, _sums(each)) for each in tensors[len(small) :] if each.dtype in RUNNER_DTYPES]

    def updated(self) -> list[Tensor]:
        """List those that have been written into since."""
        found = [tensor for tensor, version in self._versions.items() if tensor._version != version]
        found += [tensor for tensor, before in self.restore.copies if not has_same_bytes(tensor, before)]
        found += [tensor for tensor, before in self._sums if not has_same_bytes(_sums(tensor), before)]
        return list(dict.fromkeys(found))


def _writable(model: nn.Module) -> Iterator[Tensor]:
    """A compressed layer writes into none of its tensors, and nothing can into those of inference mode."""
    for module in model.modules():
        for part in () if isinstance(module, QuantizedLayer) else parts_of(vars(module)):
            is_plain = type(part) in (Tensor, nn.Parameter) and part.layout == torch.strided
            if is_plain and not (part.is_meta or part.is_nested or part.is_quantized or part.is_inference()):
                yield part


def _sums(tensor: Tensor) -> Tensor:
    return tensor.detach().sum(-1, dtype=torch.float32)
