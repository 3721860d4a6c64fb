"""Keeps the tokens that reach a block's experts, and works out the statistics of several experts at once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from qplug.compress.batching import batches_by_part, expert_of
from qplug.compress.calibration.observer import Observer
from qplug.compress.calibration.padding import without_padding
from qplug.compress.calibration.stacked_inputs import StackedInputs
from qplug.layers.experts import Experts, Routing, stack_of
from qplug.measure.outputs import tensors_in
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
        with_drift = any(tokens.has_errors for tokens in self._tokens.values())
        for part in batches_by_part(self._model, names, self._device, with_drift):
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
        shares = _shares_of_output(routing, *args, **kwargs)[counts]
        tokens.add(routing._replace(rows=routing.rows[counts], experts=routing.experts[counts]), shares)

    def _gain_of(self, layer: str) -> Tensor | float:
        """The change in the outputs of this layer's experts that makes up for an error of one."""
        return 1.0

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
        weight = cast(Tensor, self._model.get_submodule(names[0]).weight)
        seen = {
            projection: StackedInputs(len(order), self._wanted)
            for projection in {name.rpartition(".")[2] for name in names}
        }
        gain = self._gain_of(names[0])
        for piece in tokens.side_by_side([rows[index] for index in order]):
            inputs, is_padding = tokens.inputs(piece).to(weight.device, weight.dtype), piece < 0
            is_padding = is_padding.to(weight.device)
            if widening in seen:
                seen[widening].add(inputs, is_padding)
            if narrowing in seen:
                # These are called, since some may be compressed already or have hooks.
                layers = (expert.get_submodule(widening) for expert in experts)
                widened = torch.cat([layer(own) for layer, own in zip(layers, inputs, strict=False)])
                activated = tokens.experts._activate(widened).unflatten(0, inputs.shape[:2])
                seen[narrowing].add(activated, is_padding)
                if tokens.has_errors:
                    errors, is_first_half = (each.to(weight.device) for each in tokens.errors(piece, order))
                    seen[narrowing].add_drift(activated, errors.mul_(gain), is_first_half)
        return {
            name: seen[name.rpartition(".")[2]].take(
                place[expert_of(name)], name, self._model.get_submodule(name)
            )
            for name in names
        }


def _shares_of_output(routing: Routing, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """FP32 [picks]: the least changes in the picked experts' outputs that change their token's sum by one."""
    weights = next((each.float() for each in tensors_in((args, kwargs)) if each.is_floating_point()), None)
    if weights is None:
        # Llama 4 has scaled the inputs, and adds the outputs up as they are.
        tokens = routing.rows % routing.tokens
        return tokens.bincount()[tokens].float().reciprocal()
    return (weights / weights.square().sum(-1, keepdim=True)).nan_to_num(0, 0, 0).flatten()


class _Tokens:
    """Keeps each input of a module of experts once, and notes which experts it went to."""

    def __init__(self, experts: Experts) -> None:
        self.experts = experts
        self.count = 0
        self.has_errors = False
        self._parts: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
        self._errors: list[tuple[int, Tensor, Tensor]] = []
        # The tokens of the latest call that were kept, and how many it had.
        self._latest: tuple[Tensor, int] | None = None

    def add(self, routing: Routing, shares: Tensor) -> None:
        """`shares` [picks] is the part of its token's error that each pick is to make up for."""
        used, rows = routing.rows.unique(return_inverse=True)
        self._parts.append((routing.inputs[used], rows + self.count, routing.experts, shares))
        self._latest = used % routing.tokens, routing.tokens
        self.count += len(used)

    def add_errors(self, errors: Tensor, first_half: float) -> None:
        """Take what the output [tokens, features] of the latest call lacks."""
        if self._latest is not None and self._latest[1] == len(errors):
            kept = self._latest[0].to(errors.device)
            self._errors.append((self.count - len(kept), errors[kept], kept < first_half * len(errors)))
            self.has_errors = True
        self._latest = None

    def inputs(self, piece: Tensor) -> Tensor:
        return self._joined.inputs[piece]

    def errors(self, piece: Tensor, experts: Sequence[int]) -> tuple[Tensor, Tensor]:
        """For a piece of these experts' tokens, their FP32 errors, and which are in the data's first half.

        The compressed model's picks count, whatever the float one's were. Others' tokens have no error.
        """
        errors, is_first_half = self._joined_errors
        columns = torch.tensor(experts[: len(piece)], device=piece.device)[:, None]
        shares = self._joined.shares[piece, columns].masked_fill_(piece < 0, 0)
        return errors[piece] * shares[..., None], is_first_half[piece]

    def rows_of(self, index: int) -> Tensor:
        """List an expert's tokens, on the CPU. If those are few, others' follow, from all over the data."""
        inputs, by_expert, _ = self._joined
        own = by_expert[index]
        lacking = max(_MIN_TOKENS, inputs.shape[1]) - len(own)
        if lacking <= 0:
            return own
        others = own.new_ones(self.count, dtype=torch.bool).index_fill_(0, own, False).nonzero()[:, 0]
        # Even steps could fall on one position of every sequence.
        order = torch.randperm(len(others), generator=torch.Generator().manual_seed(index), device="cpu")
        return torch.cat([own, others[order[:lacking]]])

    def side_by_side(self, rows: list[Tensor]) -> Iterator[Tensor]:
        """Yield pieces [experts, tokens] of several experts' rows, in which padding is negative.

        `rows` must have the longest lists first. An expert is left out once its tokens are used up.
        """
        inputs = self._joined.inputs
        table = pad_sequence(rows, batch_first=True, padding_value=-1).to(inputs.device)
        step = max(_MIN_TOKENS, inputs.shape[1] // 2)
        for start in range(0, table.shape[1], step):
            yield table[: sum(len(each) > start for each in rows), start : start + step]

    @functools.cached_property
    def _joined(self) -> _Joined:
        inputs, rows, experts, shares = map(torch.cat, zip(*self._parts, strict=True))
        self._parts.clear()
        counts = experts.bincount(minlength=self.experts.num_experts).tolist()
        table = shares.new_zeros(self.count, len(counts)).index_put_((rows, experts), shares)
        return _Joined(inputs, rows[experts.argsort(stable=True)].cpu().split(counts), table)

    @functools.cached_property
    def _joined_errors(self) -> tuple[Tensor, Tensor]:
        inputs = self._joined.inputs
        errors = self._errors[0][1].new_zeros(self.count, self._errors[0][1].shape[1], device=inputs.device)
        is_first_half = inputs.new_zeros(self.count, dtype=torch.bool)
        while self._errors:
            start, own, are_first = self._errors.pop()
            errors[start : start + len(own)], is_first_half[start : start + len(own)] = own, are_first
        return errors, is_first_half


class _Joined(NamedTuple):
    """All tokens [count, features], each expert's rows among them, and the picks' shares [count, experts]."""

    inputs: Tensor
    by_expert: Sequence[Tensor]
    shares: Tensor
