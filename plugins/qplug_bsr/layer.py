"""The module that replaces `nn.Linear`, and the checks on its saved tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import Tensor, nn

import qplug
from qplug_kernels.bsr.dispatch import BsrRunner
from qplug_kernels.bsr.weight import BsrWeight

_TENSOR_NAMES = ("crow_indices", "col_indices", "values")


class BsrLinear(qplug.QuantizedLinear):
    """A linear layer that holds the three tensors of a `BsrWeight`. `kernel` is the option of that name."""

    crow_indices: Tensor
    col_indices: Tensor
    values: Tensor

    def __init__(
        self, layer: nn.Linear, weight: BsrWeight, kernel: str = "auto", bias: Tensor | None = None
    ) -> None:
        """`layer` gives the dtype, and the bias unless `bias` does. It may be on the meta device."""
        if weight.shape != (layer.out_features, layer.in_features):
            raise ValueError(f"a weight of shape {list(weight.shape)} does not fit {layer}")
        tensors = {name: getattr(weight, name) for name in _TENSOR_NAMES}
        super().__init__(layer, tensors if bias is None else tensors | {"bias": bias})
        self.kernel = kernel

    @property
    def packed(self) -> BsrWeight:
        shape = (self.out_features, self.in_features)
        return BsrWeight(self.crow_indices, self.col_indices, self.values, shape)

    def dequantize(self) -> Tensor:
        return self.packed.to_dense().float()

    def build_runner(self) -> BsrRunner:
        return BsrRunner(self.packed, self.bias, self.kernel)

    def extra_repr(self) -> str:
        pattern = f"block={self.packed.block}, sparsity={self.packed.sparsity:.3g}"
        return f"{super().extra_repr()}, {pattern}, kernel={self.kernel}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The values are plain weights, so they follow `.half()` and its like. Otherwise the kernels would
        # hold a 16-bit copy beside them.
        super()._apply(fn, recurse)
        self.values = self.values.to(self.weight.dtype)
        return self

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *args: Any) -> None:
        # Another weight of this shape may have another number of blocks.
        if all(prefix + name in state for name in _TENSOR_NAMES):
            tensors = {name: state[prefix + name] for name in _TENSOR_NAMES}
            try:
                read_weight(self, tensors, self.packed.block)
            except ValueError as error:
                raise RuntimeError(f"cannot load {prefix}values: {error}") from error
            for name, tensor in tensors.items():
                if (held := self.get_buffer(name)).shape != tensor.shape:
                    setattr(self, name, held.new_empty(tensor.shape))
        super()._load_from_state_dict(state, prefix, *args)


def read_weight(layer: nn.Linear, tensors: Mapping[str, Tensor], block: int) -> BsrWeight:
    """Check saved tensors against the layer that they belong to. Raises `ValueError`."""
    if (found := tensors.keys() - {"bias"}) != set(_TENSOR_NAMES):
        raise ValueError(f"expected the tensors {sorted(_TENSOR_NAMES)}, but found {sorted(found)}")
    if "bias" in tensors and not tensors["bias"].is_floating_point():
        raise ValueError(f"bias must be floating-point, not {tensors['bias'].dtype}")
    stored = {name: tensors[name] for name in _TENSOR_NAMES}
    weight = BsrWeight(**stored, shape=(layer.out_features, layer.in_features))
    weight.validate()
    if weight.block != block:
        raise ValueError(f"values has blocks of {weight.block}, but the layer was made with block={block}")
    return weight
