"""The module that replaces `nn.Linear`."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

import qplug
from qplug_kernels.runtime import gpu_obstacle
from qplug_kernels.spqr.launch import CudaRunner
from qplug_kernels.spqr.packing import TENSOR_DTYPES, PackedWeight
from qplug_kernels.spqr.reference import ReferenceRunner, decode
from qplug_kernels.spqr.validation import check_packed


class SpqrLinear(qplug.QuantizedLinear):
    """A linear layer that holds the tensors of a `PackedWeight`. `kernel` is the option of that name."""

    def __init__(
        self, layer: nn.Linear, packed: PackedWeight, kernel: str = "auto", bias: Tensor | None = None
    ) -> None:
        """`layer` gives the dtype, and the bias unless `bias` does. It may be on the meta device."""
        tensors = _buffers_of(packed)
        super().__init__(layer, tensors if bias is None else tensors | {"bias": bias})
        self.kernel = kernel

    @property
    def packed(self) -> PackedWeight:
        tensors = {name: self.get_buffer(name) for name in TENSOR_DTYPES}
        return PackedWeight.from_tensors(self.out_features, self.in_features, tensors)

    @property
    def outlier_share(self) -> float:
        return self.packed.outlier_count() / (self.out_features * self.in_features)

    def dequantize(self) -> Tensor:
        return decode(self.packed).float()

    def build_runner(self) -> qplug.Runner:
        packed = self.packed
        if self.kernel != "reference" and gpu_obstacle(packed.device) is None:
            return CudaRunner(packed, self.bias)
        return ReferenceRunner(packed, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, layout={self.packed.layout}, kernel={self.kernel}"

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # Another weight of this shape has another number of outliers, and its indices are not to be trusted.
        given = {name: state[prefix + name] for name in TENSOR_DTYPES if prefix + name in state}
        if given:
            try:
                packed = check_packed(self.out_features, self.in_features, given)
            except ValueError as error:
                raise RuntimeError(f"cannot load {prefix or 'the layer'}: {error}") from error
            for name, tensor in _buffers_of(packed).items():
                state[prefix + name] = tensor
                if (held := self.get_buffer(name)).shape != tensor.shape:
                    setattr(self, name, held.new_empty(tensor.shape))
        super()._load_from_state_dict(state, prefix, *args)


def _buffers_of(packed: PackedWeight) -> dict[str, Tensor]:
    """An empty `in_perm` stands for none, so that every layer has the same keys in its state."""
    return packed.tensors() | ({"in_perm": packed.row_offsets.new_empty(0)} if packed.in_perm is None else {})
