"""Runs a call on copies of its arguments, as a graph must, and hands what it did back to the caller."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree


class NotReplayableError(Exception):
    """A graph would miss something that the call does. The message says what."""


@dataclass(frozen=True)
class Outcome:
    """What a call on copies gave and did. A replay renews the values of its tensors.

    parts: the copies' lists, dictionaries and tensors, in the order of `parts_of`.
    written: the places of the tensors that the call wrote into.
    contents: by place, what is now in the lists and dictionaries that it changed.
    """

    output: Any
    parts: list[Any]
    written: list[int]
    contents: dict[int, Any]

    @classmethod
    def of(cls, forward: Callable[..., Any], arguments: tuple[Any, Any]) -> Outcome:
        """Call `forward` with the positional and the keyword arguments, outside inference mode."""
        parts = list(parts_of(arguments))
        before = list(map(_summary, parts))
        output = forward(*arguments[0], **arguments[1])
        changed = [place for place, part in enumerate(parts) if _summary(part) != before[place]]
        written = [place for place in changed if isinstance(parts[place], Tensor)]
        if any(_summary(parts[place])[1:] != before[place][1:] for place in written):
            raise NotReplayableError("it changes the shape or the storage of an input")
        contents = {place: copy.copy(parts[place]) for place in changed if place not in written}
        return cls(output, parts, written, contents)

    def with_unseen_writes(self, arguments: tuple[Any, Any]) -> Outcome:
        """Add the tensors that now differ from the caller's. torch counts no write through `.data`."""
        differing = {
            place
            for place, (part, given) in enumerate(zip(self.parts, parts_of(arguments), strict=True))
            if isinstance(part, Tensor) and not has_same_bytes(part, given)
        }
        return replace(self, written=sorted({*self.written, *differing}))

    def suits(self, arguments: tuple[Any, Any]) -> bool:
        """Return whether nothing that the call changes is also another of these arguments."""
        if not (self.written or self.contents):
            return True
        parts = parts_of(arguments)
        owners = [
            each.untyped_storage().data_ptr() if isinstance(each, Tensor) else id(each) for each in parts
        ]
        return all(owners.count(owners[place]) == 1 for place in (*self.written, *self.contents))

    def deliver(self, arguments: tuple[Any, Any]) -> Any:
        """Do to the caller's arguments what was done to the copies, and give a copy of the output."""
        given = list(parts_of(arguments))
        changed = {id(self.parts[place]) for place in (*self.written, *self.contents)}
        originals = {id(part): original for part, original in zip(self.parts, given, strict=True)}

        def handed_over(tree: Any, kept: Any) -> Any:
            def convert(leaf: Any) -> Any:
                if id(leaf) in kept:
                    return originals[id(leaf)]
                # An object that is no container, such as a KV cache, can hold tensors of the graph too.
                return leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf)

            return pytree.tree_map(convert, tree, is_leaf=lambda each: id(each) in kept)

        for place in self.written:
            with torch.inference_mode(given[place].is_inference()), torch.no_grad():
                given[place].copy_(self.parts[place])
        for place, contents in self.contents.items():
            given[place].clear()
            refill = given[place].extend if isinstance(contents, list) else given[place].update
            refill(handed_over(contents, originals))
        return handed_over(self.output, changed)


def parts_of(tree: Any) -> Iterator[Any]:
    """Yield the lists, dictionaries and tensors among some arguments."""
    if isinstance(tree, Tensor | list | dict):
        yield tree
    if isinstance(tree, tuple | list | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from parts_of(item)


def has_same_bytes(part: Tensor, given: Tensor) -> bool:
    """NaN would differ from itself."""
    dense = (
        each.to(part.device).flatten().clone(memory_format=torch.contiguous_format) for each in (part, given)
    )
    return torch.equal(*(each.view(torch.uint8) for each in dense))


def _summary(part: Any) -> list[Any]:
    if isinstance(part, Tensor):
        return [part._version, part.data_ptr(), part.shape, part.stride()]
    return [*part, *map(id, part.values())] if isinstance(part, dict) else list(map(id, part))


class Attributes:
    """Remembers the attributes and buffers of a model's modules, to undo what a recording does to them."""

    def __init__(self, model: nn.Module) -> None:
        # `weight_norm` and pruning compute a weight anew before each call, which a graph does too.
        modules = (module for module in model.modules() if not module._forward_pre_hooks)
        self._saved = [(table, dict(table)) for each in modules for table in (vars(each), each._buffers)]

    def restore(self) -> str | None:
        """Put back what has changed, and name one such attribute if there is any."""
        changed = None
        for table, before in self._saved:
            for name in [name for name in before if name in table and _differs(table[name], before[name])]:
                table[name], changed = before[name], name
        return changed


def _differs(now: Any, before: Any) -> bool:
    is_value = type(now) is type(before) and isinstance(now, int | float | str | Tensor)
    return is_value and now is not before and (isinstance(now, Tensor) or now != before)
