"""The `.weight` of a compressed layer, for parents and libraries that read it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qplug.errors import UsageError

# Questions that the shape, the dtype and the device answer alone.
_METADATA = frozenset(
    {
        *("device", "dtype", "grad", "grad_fn", "is_cpu", "is_cuda", "is_leaf", "is_meta", "is_nested"),
        *("layout", "ndim", "requires_grad", "shape", "__len__", "dim", "element_size", "is_complex"),
        *("is_contiguous", "is_floating_point", "numel", "size", "stride"),
    }
)
_AUGMENTED = frozenset({"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__setitem__"})


class WeightView(Tensor):
    """A read-only float tensor that holds no memory, and decodes its values each time they are used."""

    _decode: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: type[WeightView],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        decode: Callable[[], Tensor],
    ) -> WeightView:
        view = cls._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)
        view._decode = decode
        return view

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]
        if attribute in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name == "__get__" and attribute == "data":
            # The view again, so that `weight.data += delta` is refused instead of changing a copy.
            return args[0]
        in_place = name == "__set__" or name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
        target = next(iter((*args, *kwargs.values()))) if in_place else kwargs.get("out")
        if isinstance(target, cls) and name != "requires_grad_":
            raise UsageError(
                "the weight of a compressed layer is read-only: "
                "change the float model (merge an adapter, say) before quantizing it"
            )
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda view: view._decode(), (args, dict(kwargs or {})))
        return func(*args, **kwargs)
