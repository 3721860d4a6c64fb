"""Gives a module new behaviour by swapping its class for a subclass, as `torch.nn.utils.parametrize` does.

Unlike a wrapper, that leaves its hooks, its attributes, its `state_dict()` keys and `isinstance` as they
were. The subclass keeps the name of the module's own class, by which other libraries recognize modules.
"""

from __future__ import annotations

import functools
from typing import Any, ClassVar

from torch import nn

from qplug.layers.pickles import MIXINS, new_mixed_module


class Mixin(nn.Module):
    """Subclass this with the methods to override, and call `mix_into(module)` on the subclass.

    own_class: the class that the module had before.
    pickled_as: a name that pickles hold in place of the mixin's path. A fusion gives its entry point's name.
    """

    own_class: ClassVar[type[nn.Module]]
    pickled_as: ClassVar[str]
    _mixin: ClassVar[type[Mixin]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "pickled_as" in vars(cls):
            MIXINS[cls.pickled_as] = cls

    @classmethod
    def mix_into(cls, module: nn.Module) -> None:
        """Swap the module's class for one that inherits from both that class and this one."""
        own: type = type(module)
        module.__class__ = cls._mixed_class(own)

    @classmethod
    def _mixed_bases(cls, own: type) -> tuple[type, ...]:
        return cls, own

    @classmethod
    @functools.cache
    def _mixed_class(cls, own: type) -> type[Any]:
        names = {"__module__": own.__module__, "__qualname__": own.__qualname__}
        return type(own.__name__, cls._mixed_bases(own), {**names, "own_class": own, "_mixin": cls})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle finds classes by name, and the subclass has none of its own.
        own: Any = type(self)
        mixins = []
        while "_mixin" in vars(own):
            mixins.append(vars(own._mixin).get("pickled_as", own._mixin))
            own = own.own_class
        return new_mixed_module, (mixins[0], own, *mixins[1:]), self.__getstate__()  # type: ignore[no-untyped-call]
