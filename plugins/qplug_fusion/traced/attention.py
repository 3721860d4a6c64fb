"""Moves the arithmetic before 8-bit attention into the pass that rounds its queries, keys and values."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import Tensor

from qplug_fusion.traced.graph import Buffer, Call, Maker, View
from qplug_fusion.traced.lowering import Launch, lower_heads
from qplug_fusion.traced.steps import Tensors, laid_out
from qplug_kernels.attention.launch import AttentionKernel
from qplug_kernels.attention.rounding import can_round

# The reference takes only tensors.
_KERNEL = "sm90"


def takes_formulas(maker: Maker | None) -> bool:
    return isinstance(maker, Call) and maker.name == "int8_attention" and maker.args[4] == _KERNEL


def attention_step(buffer: Buffer, stored: Collection[Buffer]) -> AttentionStep | None:
    """Give the step that makes this buffer, if that is the result of such attention."""
    call = buffer.maker
    if not (isinstance(call, Call) and takes_formulas(call)):
        return None
    sources = [_source(view, stored, in_tiles=place > 0) for place, view in enumerate(call.args[:3])]
    return AttentionStep(buffer, sources, call.args[3]) if all(sources) else None


def _source(view: View, stored: Collection[Buffer], in_tiles: bool) -> list[Launch]:
    """What the pass cannot compute, such as a norm across all heads, is stored by a formula of its own."""
    for loaded in (stored, {view.buffer}):
        launches = lower_heads(view, loaded)
        if launches and all(can_round(launch.rows, in_tiles) for launch in launches):
            return launches
    return []


class AttentionStep:
    def __init__(self, buffer: Buffer, sources: Sequence[Sequence[Launch]], scale: float) -> None:
        self._buffer, self._sources, self._scale = buffer, sources, scale
        self._kernel = AttentionKernel([[launch.rows for launch in each] for each in sources], buffer.dtype)
        self.reads = [operand for each in sources for launch in each for operand in launch.operands]

    def __call__(self, tensors: Tensors, like: Tensor) -> None:
        operands = [
            [[tensors[operand] for operand in launch.operands] for launch in each] for each in self._sources
        ]
        tensors[self._buffer] = laid_out(self._kernel(operands, self._scale), self._buffer)
