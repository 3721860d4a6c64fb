"""A module whose own weights have become linear layers inside it, which any backend can then replace.

The module changes its class and stays the same object, so its hooks, attributes and places stay too.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import nn


class Holder(nn.Module):
    """former_parameters: the names of the parameters that its layers stand for."""

    own_class: type[nn.Module]
    former_parameters: tuple[str, ...]
    _kind: type[Holder]

    @classmethod
    def bases(cls, own: type) -> tuple[type, ...]:
        return cls, own

    @classmethod
    def adopt(cls, module: nn.Module, names: tuple[str, ...], children: dict[str, nn.Module]) -> None:
        """Put `children` in the place of the parameters of these names."""
        kind: type = cls
        own: type = type(module)
        vars(module).update(
            _parameters={name: value for name, value in module._parameters.items() if name not in names},
            _modules={**module._modules, **children},
            former_parameters=names,
        )
        module.__class__ = _holder_class(kind, own)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle finds classes by name, and the subclass has none of its own.
        return _new_holder, (self._kind, self.own_class), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _holder_class(kind: Any, own: type) -> type[nn.Module]:
    return type(
        own.__name__, kind.bases(own), {"own_class": own, "_kind": kind, "__module__": own.__module__}
    )


def _new_holder(kind: Any, own: type) -> nn.Module:
    return object.__new__(_holder_class(kind, own))
