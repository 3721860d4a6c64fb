"""A holder is a module whose own weights have become linear layers inside it, which backends can replace."""

from __future__ import annotations

from torch import nn

from qplug.layers.mixin import Mixin
from qplug.layers.pickles import new_mixed_module


class Holder(Mixin):
    """`former_parameters` has the names of the parameters that its layers stand for."""

    former_parameters: tuple[str, ...]

    @classmethod
    def adopt(cls, module: nn.Module, names: tuple[str, ...], children: dict[str, nn.Module]) -> None:
        """Put `children` in the place of the parameters of these names."""
        vars(module).update(
            _parameters={name: value for name, value in module._parameters.items() if name not in names},
            _modules={**module._modules, **children},
            former_parameters=names,
        )
        cls.mix_into(module)


_new_holder = new_mixed_module  # Old pickles hold this name.
