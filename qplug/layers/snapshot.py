"""Notices when a module's settings or tensors change after a graph or a fused program is made from it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

# torch gives each module a dozen empty dictionaries, of which only these can change what a call does.
_TORCH_TABLES = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")


class Snapshot:
    """Remembers the attributes of some objects, each given as `vars(it)`, and keeps their values alive.

    Lists, sets and dictionaries change in place, and hold settings such as an adapter's scale. So it also
    remembers what is in those, except for the attributes that `shallow` names.
    """

    def __init__(self, attributes: Iterable[dict[str, Any]], shallow: Collection[str] = ()) -> None:
        self._tables: list[Any] = list(attributes)
        self._tables += [
            value
            for table in self._tables
            for name, value in table.items()
            if name not in shallow and _holds_settings(name, value)
        ]
        self._contents = [dict(table) if isinstance(table, dict) else table.copy() for table in self._tables]

    def holds(self) -> bool:
        """Return whether everything is still as it was."""
        try:
            return self._tables == self._contents
        except (RuntimeError, ValueError):
            # Only a tensor or an array that has been replaced gets as far as `==`.
            return False


class Addresses:
    """Remembers where some tensors lie. Assigning to `.data`, as offloading does, shows only there."""

    __slots__ = ("_addresses", "tensors")

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.tensors = list(tensors)
        self._addresses = list(map(Tensor.data_ptr, self.tensors))

    def hold(self) -> bool:
        """Return whether none of them has moved."""
        return self._addresses == list(map(Tensor.data_ptr, self.tensors))


def _holds_settings(name: str, value: object) -> bool:
    if isinstance(value, dict):
        return bool(value) or name in _TORCH_TABLES
    return isinstance(value, list | set) and name != "_non_persistent_buffers_set"
