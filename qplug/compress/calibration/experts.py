"""Keeps the tokens that reach a block's experts, and works out one expert's statistics at a time."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qplug.compress.calibration.observer import Observer
from qplug.compress.calibration.padding import without_padding
from qplug.layers.experts import Experts, Routing, stack_of
from qplug.records import StatisticName, Statistics

# Or as many as it has input features. From this many on, statistics are taken as they are.
_MIN_TOKENS = 256


class BlockObserver(Observer):
    """Observes layers that may belong to experts. Take an expert's layers one after the other."""

    def __init__(
        self,
        model: nn.Module,
        names: Collection[str],
        wanted: Collection[StatisticName],
        device: torch.device | None,
    ) -> None:
        self._tokens: dict[str, _Tokens] = {}
        self._expert: Observer | None = None
        self._unobserved: set[str] = set()
        for name in names:
            holder = stack_of(name)
            if isinstance(experts := model.get_submodule(holder), Experts):
                self._tokens.setdefault(holder, _Tokens(experts))
                self._unobserved.add(name)
        others = {name: model.get_submodule(name) for name in names if name not in self._unobserved}
        super().__init__(others, wanted, device)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with super().watching(), contextlib.ExitStack() as hooks:
            for tokens in self._tokens.values():
                hook = functools.partial(self._keep, tokens)
                hooks.enter_context(tokens.experts.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def take(self, name: str) -> Statistics | None:
        if name in self._layers:
            return super().take(name)
        if name in self._unobserved:
            self._observe_expert(name)
        assert self._expert is not None
        return self._expert.take(name)

    def _keep(self, tokens: _Tokens, experts: Experts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        routing = experts.routing(*args, **kwargs)
        positions = torch.arange(routing.tokens, device=routing.rows.device)
        counts = torch.isin(routing.rows % routing.tokens, without_padding(positions[:, None], self.masks))
        tokens.add(routing._replace(rows=routing.rows[counts], experts=routing.experts[counts]))

    def _observe_expert(self, name: str) -> None:
        prefix = name.rpartition(".")[0]
        tokens, index = self._tokens[stack_of(name)], int(prefix.rpartition(".")[2])
        expert = tokens.experts.expert(index)
        layers = {key: layer for key, layer in expert.named_modules(prefix=prefix) if key in self._unobserved}
        self._unobserved -= layers.keys()
        self._expert = Observer(layers, self._wanted, self._device)
        weight = layers[name].get_parameter("weight")
        with self._expert.watching(), torch.no_grad():
            for inputs in tokens.of_expert(index):
                tokens.experts.run_expert(index, inputs.to(weight.device, weight.dtype))


class _Tokens:
    """Keeps each input of a module of experts once, and notes which experts it went to."""

    def __init__(self, experts: Experts) -> None:
        self.experts = experts
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []
        self._count = 0

    def add(self, routing: Routing) -> None:
        used, rows = routing.rows.unique(return_inverse=True)
        self._parts.append((routing.inputs[used], rows + self._count, routing.experts))
        self._count += len(used)

    def of_expert(self, index: int) -> Iterator[Tensor]:
        """Yield its tokens [rows, features]. If those are few, others' follow, from all over the data."""
        if not self._parts:
            return
        inputs, rows, experts = self._joined
        own = rows[experts == index]
        if len(own):
            yield inputs[own]
        is_other = torch.ones_like(inputs[:, 0], dtype=torch.bool).index_fill_(0, own, False)
        others = is_other.nonzero()[:, 0]
        lacking = min(max(_MIN_TOKENS, inputs.shape[1]) - len(own), len(others))
        if lacking > 0:
            # Even steps could fall on one position of every sequence.
            order = torch.randperm(len(others), generator=torch.Generator().manual_seed(index), device="cpu")
            yield inputs[others[order[:lacking].to(others.device)]]

    @functools.cached_property
    def _joined(self) -> tuple[Tensor, Tensor, Tensor]:
        inputs, rows, experts = map(torch.cat, zip(*self._parts, strict=True))
        self._parts = [(inputs, rows, experts)]
        return inputs, rows, experts
