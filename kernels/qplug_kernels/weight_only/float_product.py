"""Float linear layers with the steps around them fused, for the few tokens of a decoding step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from qplug_kernels.decoder.rows import VECTOR
from qplug_kernels.decoder.terms import RmsNorm
from qplug_kernels.runtime import PlanCache, device_info
from qplug_kernels.weight_only.layout import BAND
from qplug_kernels.weight_only.matvec import Format, Matvec
from qplug_kernels.weight_only.normed_product import NormedProduct
from qplug_kernels.weight_only.product import SOURCES, Layer, ProductLaunch, arranged

FLOAT_FORMAT = Format(SOURCES / "float_matvec.cu", "float_matvec", 64, BAND * 128, (("ROW_SCALES", False),))


class FloatProduct(NormedProduct):
    """Takes and gives what a fused runner does, but only for the inputs that it `takes`."""

    def __init__(self, layers: Sequence[Layer], norm: RmsNorm | None, gate: str | None) -> None:
        super().__init__(layers, norm, gate)
        self._cache: PlanCache[ProductLaunch | None] = PlanCache()

    @classmethod
    def of(
        cls, linears: Sequence[nn.Linear], x: Tensor, norm: RmsNorm | None, gate: str | None
    ) -> FloatProduct | None:
        """`None` unless the kernel can read these layers as they are, for inputs like `x`."""
        tensors = [tensor for linear in linears for tensor in linear.parameters()]
        if linears[0].in_features % VECTOR or not all(
            (each.dtype, each.device) == (x.dtype, x.device)
            and each.is_contiguous()
            and each.data_ptr() % 16 == 0
            for each in tensors
        ):
            return None
        layers = arranged([Layer(each.out_features, each.weight, each.bias) for each in linears], gate)
        return None if layers is None else cls(layers, norm, gate)

    def takes(self, x: Tensor) -> bool:
        if x.numel() not in self._cache.plans:
            matvec = self._matvec(x)
            self._cache.add(x.numel(), matvec.prepare(self._layers, self._norm) if matvec else None)
        return self._cache.plans[x.numel()] is not None

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> Any:
        launch = self._cache.plans[x.numel()]
        assert launch is not None
        outputs = launch(x, addend)
        return outputs if len(outputs) > 1 else outputs[0]

    def _matvec(self, x: Tensor) -> Matvec | None:
        shape, device = self._shape(x), device_info(x.device)
        rooms = (device.half_shared_bytes, device.shared_bytes)
        return next(filter(None, (Matvec.fitting(FLOAT_FORMAT, shape, device, room) for room in rooms)), None)
