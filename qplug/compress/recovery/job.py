"""What both ways of training share: the two models, the data and the settings."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qplug.compress.recovery.data import Data, shuffled_steps
from qplug.compress.recovery.request import Progress
from qplug.compress.recovery.student import CompressedSite, students_in_place
from qplug.compress.recovery.teacher import autocast
from qplug.methods.distillation import train
from qplug.records import Context

Example = TypeVar("Example")

_INEXACT_SHARE = 0.75


@dataclass(frozen=True)
class Job:
    """`left` collects the layers that were not trained, with the reasons."""

    model: nn.Module
    teacher: nn.Module
    layers: Mapping[str, CompressedSite]
    data: Data
    steps: int
    seed: int
    context: Context
    progress: Progress
    left: dict[str, str] = field(default_factory=dict)

    def train(
        self,
        names: Iterable[str],
        examples: Sequence[Example],
        loss_of: Callable[[Example], Tensor],
        title: str,
        rate_share: float = 1,
    ) -> None:
        """Train the named layers, and store the result in them."""
        steps = shuffled_steps(examples, self.data.per_step, self.seed)

        def step_losses(step: int) -> Iterator[Tensor]:
            for student in students:
                student.form.exact = step >= _INEXACT_SHARE * self.steps
            for example in next(steps):
                with autocast(self.context.device, self.context.dtype):
                    loss = loss_of(example) / self.data.per_step
                yield loss

        self.progress(title, 0, self.steps)
        layers = {name: self.layers[name] for name in names}
        with students_in_place(layers, self.left) as students, torch.enable_grad():
            rates = {value: rate * rate_share for each in students for value, rate in each.rates.items()}
            for done, loss in train(rates, self.steps, step_losses) if rates else ():
                self.progress(f"{title}, at a loss of {loss:.3g}", done, self.steps)


@torch.no_grad()
def mean_loss(loss_of: Callable[[Any], Tensor], examples: Sequence[Any]) -> float:
    return sum(float(loss_of(example)) for example in examples) / len(examples)
