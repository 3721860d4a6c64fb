"""Keeps the tokens that reach a block's experts, and works out the statistics of several experts at once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from qplug.compress.batching import batches_by_part, expert_of
from qplug.compress.calibration.observer import Observer
from qplug.compress.calibration.padding import without_padding
from qplug.compress.calibration.stacked_inputs import StackedInputs
from qplug.layers.experts import Experts, Routing, stack_of
from qplug.records import StatisticName, Statistics

# Or as many as it has input features. From this many on, statistics are taken as they are.
_MIN_TOKENS = 256

# The statistics of layers that can be compressed side by side, by name. `None` means that no input came.
Batch = dict[str, Statistics | None]


class BlockObserver(Observer):
    """Observes layers that may belong to experts."""

    def __init__(
        self,
        model: nn.Module,
        names: Collection[str],
        wanted: Collection[StatisticName],
        device: torch.device | None,
    ) -> None:
        self._model = model
        holders = {holder: model.get_submodule(holder) for holder in dict.fromkeys(map(stack_of, names))}
        self._tokens = {name: _Tokens(each) for name, each in holders.items() if isinstance(each, Experts)}
        others = {name: model.get_submodule(name) for name in names if stack_of(name) not in self._tokens}
        super().__init__(others, wanted, device)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with super().watching(), contextlib.ExitStack() as hooks:
            for tokens in self._tokens.values():
                hook = functools.partial(self._keep, tokens)
                hooks.enter_context(tokens.experts.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def take_batches(self, names: Sequence[str]) -> Iterator[Batch]:
        """Yield the statistics of these layers. An expert's are all observed before any is yielded."""
        for part in batches_by_part(self._model, names, self._device):
            first = part[0][0]
            if (tokens := self._tokens.get(stack_of(first))) is None:
                yield {first: self.take(first)}
                continue
            found = self._observe_experts(tokens, [name for batch in part for name in batch])
            for batch in part:
                yield {name: found.pop(name, None) for name in batch}

    def _keep(self, tokens: _Tokens, experts: Experts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        routing = experts.routing(*args, **kwargs)
        positions = torch.arange(routing.tokens, device=routing.rows.device)
        counts = torch.isin(routing.rows % routing.tokens, without_padding(positions[:, None], self.masks))
        tokens.add(routing._replace(rows=routing.rows[counts], experts=routing.experts[counts]))

    @torch.no_grad()
    def _observe_experts(self, tokens: _Tokens, names: Sequence[str]) -> dict[str, Statistics]:
        if not tokens.count:
            return {}
        rows = {index: tokens.rows_of(index) for index in set(map(expert_of, names))}
        # With the busiest first, the experts that have tokens left are always the leading ones.
        order = sorted(rows, key=lambda index: (-len(rows[index]), index))
        place = {index: position for position, index in enumerate(order)}
        experts = [tokens.experts.expert(index) for index in order]
        widening, narrowing = (name for name, _ in experts[0].named_children())
        weight = self._model.get_submodule(names[0]).weight
        seen = {
            projection: StackedInputs(len(order), self._wanted)
            for projection in {name.rpartition(".")[2] for name in names}
        }
        for inputs, is_padding in tokens.side_by_side([rows[index] for index in order]):
            inputs, is_padding = inputs.to(weight.device, weight.dtype), is_padding.to(weight.device)
            if widening in seen:
                seen[widening].add(inputs, is_padding)
            if narrowing in seen:
                # These are called, since some may be compressed already or have hooks.
                layers = (expert.get_submodule(widening) for expert in experts)
                widened = torch.cat([layer(own) for layer, own in zip(layers, inputs, strict=False)])
                seen[narrowing].add(
                    tokens.experts._activate(widened).unflatten(0, inputs.shape[:2]), is_padding
                )
        return {
            name: seen[name.rpartition(".")[2]].take(
                place[expert_of(name)], name, self._model.get_submodule(name)
            )
            for name in names
        }


class _Tokens:
    """Keeps each input of a module of experts once, and notes which experts it went to."""

    def __init__(self, experts: Experts) -> None:
        self.experts = experts
        self.count = 0
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, routing: Routing) -> None:
        used, rows = routing.rows.unique(return_inverse=True)
        self._parts.append((routing.inputs[used], rows + self.count, routing.experts))
        self.count += len(used)

    def rows_of(self, index: int) -> Tensor:
        """List an expert's tokens, on the CPU. If those are few, others' follow, from all over the data."""
        inputs, by_expert = self._joined
        own = by_expert[index]
        lacking = max(_MIN_TOKENS, inputs.shape[1]) - len(own)
        if lacking <= 0:
            return own
        others = own.new_ones(self.count, dtype=torch.bool).index_fill_(0, own, False).nonzero()[:, 0]
        # Even steps could fall on one position of every sequence.
        order = torch.randperm(len(others), generator=torch.Generator().manual_seed(index), device="cpu")
        return torch.cat([own, others[order[:lacking]]])

    def side_by_side(self, rows: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pieces of several experts' tokens as [experts, tokens, features], and which are padding.

        `rows` must have the longest lists first. An expert is left out once its tokens are used up.
        """
        inputs, _ = self._joined
        table = pad_sequence(rows, batch_first=True, padding_value=-1).to(inputs.device)
        step = max(_MIN_TOKENS, inputs.shape[1] // 2)
        for start in range(0, table.shape[1], step):
            piece = table[: sum(len(each) > start for each in rows), start : start + step]
            yield inputs[piece], piece < 0

    @functools.cached_property
    def _joined(self) -> tuple[Tensor, Sequence[Tensor]]:
        """All tokens [count, features], and each expert's rows among them."""
        inputs, rows, experts = map(torch.cat, zip(*self._parts, strict=True))
        self._parts.clear()
        counts = experts.bincount(minlength=self.experts.num_experts).tolist()
        return inputs, rows[experts.argsort(stable=True)].cpu().split(counts)
