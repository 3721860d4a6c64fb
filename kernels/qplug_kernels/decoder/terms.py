"""What the decoder's kernels and their references are told."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qplug_kernels.runtime.params import is_vector_of


@dataclass(frozen=True)
class RmsNorm:
    """`x / sqrt(mean(x²) + epsilon) * (weight + offset)`, with a weight of [features]."""

    weight: Tensor
    epsilon: float
    offset: float = 0

    @classmethod
    def of(cls, module: object, features: int, dtype: torch.dtype, device: torch.device) -> RmsNorm | None:
        """`None` unless this is an `nn.RMSNorm` that the kernels can apply to such inputs."""
        if not isinstance(module, nn.RMSNorm) or module.eps is None:
            return None
        suited = is_vector_of(module.weight, dtype, device) and len(module.weight) == features
        return cls(module.weight.detach(), module.eps) if suited else None

    @staticmethod
    def fields(norm: RmsNorm | None) -> tuple[int | None, float, float]:
        """Give a kernel the weight's address, the epsilon and the offset of a norm, or blanks."""
        return (None, 0, 0) if norm is None else (norm.weight.data_ptr(), norm.epsilon, norm.offset)


@dataclass(frozen=True)
class Pending:
    """What waits to join a residual, which then becomes `(residual + addend_gain * after(addend)) * gain`.

    addends: one like the residual, or two that are added after each has had one of the `norms`.
    gain: [1], of any float dtype.
    """

    addends: tuple[Tensor, ...]
    after: RmsNorm | None = None
    addend_gain: float = 1
    gain: Tensor | None = None
    norms: tuple[RmsNorm, ...] = ()


@dataclass(frozen=True)
class Heads:
    """One layer's attention.

    width: the features of a head.
    window: the most tokens that a query sees, its own included.
    norms: of each query head and each key head, with one epsilon and offset.
    normalizes_values: whether each value head gets such a norm too, with no weight.
    sinks: [queries], a score for each head that takes part in its softmax and has no value.
    is_gated: whether each head of the queries is followed by as many gates, whose sigmoid scales its output.
    """

    queries: int
    keys: int
    width: int
    scale: float
    window: int | None = None
    norms: tuple[RmsNorm, RmsNorm] | None = None
    normalizes_values: bool = False
    sinks: Tensor | None = None
    is_gated: bool = False


@dataclass(frozen=True)
class LayerCache:
    """One layer's memory of a batch, by slot. Sequences are padded on the left, so all share their slots.

    keys, values: [batch, key heads, capacity, width], with slot s at s % capacity. The capacity is at least
        16, and holds the window or else every slot.
    cosines, sines: [batch, slots, rotated features], of each slot's position.
    padding: int64 [batch], the slots before each sequence's first token.
    slot: int64 [], the new token's.
    arrivals: int32 [batch * query heads], zeros for the kernel to count in.
    """

    keys: Tensor
    values: Tensor
    cosines: Tensor
    sines: Tensor
    padding: Tensor
    slot: Tensor
    arrivals: Tensor


@dataclass(frozen=True)
class DeltaRule:
    """One layer's gated delta rule. Neighbouring value heads share a key head.

    taps: [channels of Q, K and V, tokens], of the causal convolution, which SiLU follows.
    log_rates, step_biases: [value heads]. The state decays by `exp(log_rate) * softplus(step + step_bias)`.
    norm: of each head's output, which SiLU of the gates then scales.
    """

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: Tensor
    log_rates: Tensor
    step_biases: Tensor
    norm: RmsNorm


@dataclass(frozen=True)
class DeltaState:
    """One such layer's memory of a batch. `padding` and `slot` are as in `LayerCache`.

    history: [batch, taps, channels], the convolution's last inputs, with that of slot s at s % taps.
    state: FP32 [batch, value heads, value width, key width].
    """

    history: Tensor
    state: Tensor
    padding: Tensor
    slot: Tensor
