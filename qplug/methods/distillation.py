"""Trains compressed weights to give a float model's outputs, whatever their number format."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from qplug.measure.outputs import tensors_in

_WARM_UP = 0.05
# Reading the loss makes the host wait for the device.
_REPORT_EVERY = 10
# Logits are taken to FP32 this many at a time.
_LOGITS = 2**26


class Trainable(nn.Module):
    """A compressed layer's weight as a function of FP32 parameters, which keeps to the layer's format.

    `rates` gives Adam's highest learning rate for each parameter, by name. A step moves a value by about its
    rate, so give the parameters units that suit any layer, such as a share of its typical weight.

    `exact` is false for the first three quarters of the steps. A format with fine steps should not round
    then, since no value would move until its updates added up to half a step.
    """

    rates: ClassVar[Mapping[str, float]]
    exact = True

    def forward(self) -> Tensor:
        """The FP32 weight in its original shape. Before any training it is what `dequantize()` gives."""
        raise NotImplementedError(f"{type(self).__name__} must implement forward()")

    def tensors(self) -> Mapping[str, Tensor]:
        """The entries of the layer's `state_dict()` that training has changed, as new tensors."""
        raise NotImplementedError(f"{type(self).__name__} must implement tensors()")

    @staticmethod
    def rounded(values: Tensor, least: int, most: int) -> Tensor:
        """The nearest whole numbers within the bounds. The gradient passes straight through."""
        whole: Tensor = _Rounding.apply(values, least, most)  # type: ignore[no-untyped-call]
        return whole


class _Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, least: int, most: int) -> Tensor:
        return values.round().clamp_(least, most)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


def train(
    rates: Mapping[nn.Parameter, float], steps: int, step_losses: Callable[[int], Iterable[Tensor]]
) -> Iterator[tuple[int, float]]:
    """Adam on the sum of each step's losses. Now and then yields the steps done and the recent mean loss."""
    groups = defaultdict(list)
    for parameter, rate in rates.items():
        groups[rate].append(parameter)
    device = next(iter(rates)).device
    # The usual epsilon would swamp the gradients of a large model's codes.
    optimizer = torch.optim.Adam(
        [{"params": group} for group in groups.values()], betas=(0.9, 0.99), eps=1e-15, fused=True
    )
    # It keeps FP16 gradients in range, and in any dtype it drops a step that is not finite.
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**12, growth_interval=100)
    recent: list[Tensor] = []
    for step in range(steps):
        for group, rate in zip(optimizer.param_groups, groups, strict=True):
            group["lr"] = rate * _share_of_rate(step, steps)
        total = torch.zeros((), device=device)
        for loss in step_losses(step):
            if loss.requires_grad:
                scaler.scale(loss).backward()
            total += loss.detach().to(device)
        if any(parameter.grad is not None for parameter in rates):
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        recent.append(total)
        if len(recent) == _REPORT_EVERY or step + 1 == steps:
            yield step + 1, float(torch.stack(recent).mean())
            recent.clear()


def _share_of_rate(step: int, steps: int) -> float:
    return min(1, (step + 1) / (_WARM_UP * steps)) * (1 + math.cos(math.pi * step / steps)) / 2


def squared_error(output: Any, target: Any) -> Tensor:
    """The squared error over the target's square, as a mean over the floating-point tensors in them."""
    errors = []
    for ours, theirs in zip(tensors_in(output), tensors_in(target), strict=True):
        if theirs.is_floating_point() and theirs.numel():
            # Masked scores are infinite in both.
            finite = theirs.isfinite()
            ours, theirs = ours.float().where(finite, 0), theirs.float().where(finite, 0)
            errors.append((ours - theirs).square().mean() / theirs.square().mean().clamp(min=1e-20))
    if not errors:
        raise ValueError("the output holds no floating-point tensor to train on")
    return torch.stack(errors).mean()


def divergence(output: Any, target: Any) -> Tensor:
    """The mean KL(target || output) of a language model's predictions, in nats."""
    ours, theirs = (_logits(each).flatten(0, -2) for each in (output, target))
    loss: Tensor = _Divergence.apply(ours, theirs)  # type: ignore[no-untyped-call]
    return loss


def _logits(output: Mapping[str, Tensor] | Sequence[Tensor]) -> Tensor:
    return output["logits"] if isinstance(output, Mapping) else next(each for each in output if each.ndim)


class _Divergence(torch.autograd.Function):
    """For [positions, vocabulary]. Autograd would keep several FP32 copies, which outweigh a small model."""

    @staticmethod
    def forward(ctx: Any, ours: Tensor, theirs: Tensor) -> Tensor:
        gaps, total = torch.empty_like(ours), ours.new_zeros((), dtype=torch.float32)
        rows = max(1, _LOGITS // ours.shape[1])
        for *logits, gap in zip(ours.split(rows), theirs.split(rows), gaps.split(rows), strict=True):
            found, wanted = (each.log_softmax(-1, dtype=torch.float32) for each in logits)
            chances = wanted.exp()
            total += wanted.sub_(found).mul_(chances).masked_fill_(chances == 0, 0).sum()
            gap.copy_(found.exp_().sub_(chances))
        ctx.save_for_backward(gaps)
        return total / len(ours)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (gaps,) = ctx.saved_tensors
        return gaps * (gradient / len(gaps)), None
