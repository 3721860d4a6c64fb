"""Lets an embedding table look tokens up in the rows of a linear layer, which a tied head is too."""

from __future__ import annotations

import inspect

from torch import Tensor, nn

from qplug.layers.holder import Holder
from qplug.layers.linear_and_conv import QuantizedLinear

ROWS = "rows"


class Table(Holder, nn.Embedding):
    pickled_as = "table"
    rows: nn.Linear

    @classmethod
    def _mixed_bases(cls, own: type) -> tuple[type, ...]:
        """A subclass comes first, so that its `super().forward` arrives here."""
        return (cls,) if own is nn.Embedding else (own, cls)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.rows.weight

    def close(self) -> None:
        """Become the plain table again. Its rows must be a float layer."""
        weight = self.rows.get_parameter("weight")
        del self.rows, self.former_parameters
        self.__class__ = self.own_class  # type: ignore[assignment]
        self.register_parameter("weight", weight)

    def forward(self, input: Tensor) -> Tensor:
        rows = self.rows
        if not isinstance(rows, QuantizedLinear):
            return super().forward(input)
        if "_hf_hook" not in vars(rows):
            return rows.look_up(input)
        # accelerate fetches an offloaded layer's tensors only when the layer is called.
        hook = vars(rows)["_hf_hook"]
        (input,), _ = hook.pre_forward(rows, input)
        output: Tensor = hook.post_forward(rows, rows.look_up(input))
        return output


def is_plain_table(module: nn.Module) -> bool:
    """Return whether it only looks rows up. A subclass, as Gemma's, may work on the tokens or the result."""
    if not isinstance(module, nn.Embedding) or module.max_norm is not None or hasattr(module, ROWS):
        return False
    forward = inspect.unwrap(type(module).forward)
    looks_up = forward is nn.Embedding.forward or "super" in forward.__code__.co_names
    return looks_up and "weight" in module._parameters
