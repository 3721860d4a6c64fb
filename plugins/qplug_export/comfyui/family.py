"""What a description of a family says. It serves both writing and reading. This imports no torch."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Names = Mapping[str, str | tuple[str, ...]]
Shapes = Mapping[str, Sequence[int]]

# ComfyUI counts a model's heads by dividing its width by this.
HEAD_SIZE = 128


@dataclass(frozen=True)
class Family:
    """Says how ComfyUI stores the models of some classes of diffusers.

    marks: stored tensors that together tell a file of this family from others.
    names: from ComfyUI's name of a module or a tensor to diffusers'. `*` is one part of a name. The first
        line that fits holds, and a name that none fits is the same in both. Several layers are joined by
        their rows, and all but the last of them are square.
    assumed: the configuration that ComfyUI takes for granted, since a file has none.
    measure: gives the rest of the configuration from the shapes of the stored tensors.
    swapped: the stored layers whose two halves of rows are in the other order.
    flags: empty tensors, each with the field of the configuration that is true if a file has it.
    ignored: stored tensors that neither ComfyUI nor diffusers uses.
    """

    name: str
    classes: tuple[str, ...]
    marks: tuple[str, ...]
    names: Names
    assumed: Mapping[str, Any]
    measure: Callable[[Shapes], dict[str, Any]]
    swapped: Collection[str] = ()
    flags: Mapping[str, str] = field(default_factory=dict)
    ignored: Collection[str] = ()

    def stored_name(self, name: str) -> str:
        """Give ComfyUI's name for one of diffusers'."""
        found = (_moved(name, own, stored) for stored, parts in self._lines() for own in parts)
        return next(filter(None, found), name)

    def own_names(self, name: str) -> list[str]:
        """Give diffusers' names for one of ComfyUI's, in the order of their rows."""
        found = ([_moved(name, stored, own) for own in parts] for stored, parts in self._lines())
        return next(filter(all, found), [name])

    def is_swapped(self, stored_name: str) -> bool:
        return stored_name.rpartition(".")[0] in self.swapped

    def configuration(self, shapes: Shapes) -> dict[str, Any]:
        """Give diffusers' configuration of a file, as ComfyUI would take it. Raises `KeyError`."""
        flags = {option: name in shapes for name, option in self.flags.items()}
        return {"_class_name": self.classes[0], **self.assumed, **self.measure(shapes), **flags}

    def _lines(self) -> list[tuple[str, tuple[str, ...]]]:
        return [(stored, _parts(own)) for stored, own in self.names.items()]


def within(stored: str, own: str, names: Names) -> dict[str, tuple[str, ...]]:
    """Give the names of what lies in a module that ComfyUI calls `stored` and diffusers `own`."""
    return {
        f"{stored}.{name}": tuple(f"{own}.{part}" for part in _parts(parts)) for name, parts in names.items()
    }


def count_blocks(shapes: Shapes, stack: str) -> int:
    return len({name.split(".")[1] for name in shapes if name.startswith(f"{stack}.")})


def count_heads(width: int) -> int:
    """A narrower model gets one head, so that the tensor which does not fit is named."""
    return max(width // HEAD_SIZE, 1)


def _parts(own: str | tuple[str, ...]) -> tuple[str, ...]:
    return (own,) if isinstance(own, str) else own


def _moved(name: str, source: str, target: str) -> str:
    """Give the name with `target` in the place of `source`, or none if it does not begin so."""
    match = _pattern(source).match(name)
    return target.replace("*", "{}").format(*match.groups()) + name[match.end() :] if match else ""


@functools.cache
def _pattern(template: str) -> re.Pattern[str]:
    return re.compile(re.escape(template).replace(r"\*", "([^.]+)") + r"(?=\.|$)")
