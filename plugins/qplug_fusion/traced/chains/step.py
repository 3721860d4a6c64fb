"""Fuses the twin of a model that `qplug.graphed` has made for its steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from qplug_fusion.conditions import can_fuse
from qplug_fusion.traced.chains.deferring import Deferring
from qplug_kernels.steps import Steps


def fuse_step(twin: Any) -> None:
    like = next(each for each in twin.parameters() if each.dtype == twin.dtype).new_empty(1)
    if not can_fuse(like):
        return
    deferring, forward, products = Deferring(like.device), twin.forward, _Products()

    def fused_forward(*args: Any, **kwargs: Any) -> Any:
        with deferring.active():
            output = forward(*args, **kwargs)
        products.end_step()
        return output

    def run_whole(module: nn.Module, own: Callable[..., Any]) -> Callable[..., Any]:
        def whole_forward(*args: Any, **kwargs: Any) -> Any:
            with deferring.paused():
                if isinstance(module, nn.Linear) and len(args) == 1 and not kwargs:
                    return products.run(module, own, args[0])
                return own(*args, **kwargs)

        return whole_forward

    vars(twin)["forward"] = fused_forward
    for module in _whole_modules(twin):
        vars(module)["forward"] = run_whole(module, module.forward)


def _whole_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the compressed layers and experts, whose insides are the model's own."""
    for child in module.children():
        yield from [child] if "qplug_runs_whole" in vars(child) else _whole_modules(child)


class _Products:
    """Learns in the first step which layers read one input, and runs those as one product from then on."""

    def __init__(self) -> None:
        # The input's tensor is kept, so that its id stays its own.
        self._readers: dict[int, tuple[Tensor, list[nn.Module]]] | None = {}
        self._joined: dict[nn.Module, tuple[Callable[..., Any], list[nn.Module]]] = {}
        self._early: dict[nn.Module, tuple[Tensor, int, Tensor]] = {}

    def run(self, layer: nn.Linear, own: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if self._readers is not None:
            self._readers.setdefault(id(x), (x, []))[1].append(layer)
        if (early := self._early.pop(layer, None)) and early[0] is x and early[1] == x._version:
            return early[2]
        if layer not in self._joined or not x.is_contiguous() or x.data_ptr() % 16:
            return own(x)
        fused, others = self._joined[layer]
        outputs: list[Tensor] = [output.contiguous() for output in fused(x)]
        first, *rest = outputs
        self._early.update(
            (other, (x, x._version, output)) for other, output in zip(others, rest, strict=True)
        )
        return first

    def end_step(self) -> None:
        for x, layers in (self._readers or {}).values():
            while len(layers) > 1 and can_fuse(x):
                layers = self._join(x, list(dict.fromkeys(layers)))
        self._readers = None
        self._early.clear()

    def _join(self, x: Tensor, layers: list[nn.Module]) -> list[nn.Module]:
        """Join the first layer with as many of the next as it takes on, and give the rest."""
        first, *others = layers
        for count in range(len(others), 0, -1):
            if fused := Steps(others=others[:count]).ask(first, x):
                self._joined[first] = fused, others[:count]
                return others[count:]
        return others
