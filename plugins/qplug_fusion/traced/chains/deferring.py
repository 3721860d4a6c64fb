"""Holds small operations back until something needs their results."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from qplug_fusion.traced.chains.pending import FLOATS, DoesNotFitError, Pending
from qplug_fusion.traced.chains.rules import RULES, Builder
from qplug_fusion.traced.graph import Layout, outputs_of

# Beyond this many elements, torch's vectorized kernels gain more than a launch costs.
_MAX_ELEMENTS = 2**20
# Only these may make truth values or places, since a chain's arithmetic is that of floats.
_NOT_ARITHMETIC = ("topk", "_to_copy", "clone", "logical_not", "bitwise_not")
_READS_MEMORY = (Tensor.data_ptr, Tensor.tolist, Tensor.numpy, Tensor.untyped_storage)


class Deferring(TorchDispatchMode):
    """Within `active()`, an operator with a rule gives an empty tensor, which is filled before any use."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._pending = device, Pending()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with _ForeignKernels(self), self:
            yield
        self.flush()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with _unwatched():
            self.flush()
            yield

    def flush(self) -> None:
        pending, self._pending = self._pending, Pending()
        if pending.results:
            with _unwatched():
                pending.run(self._device)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or name == "_unsafe_view":
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            likes = self._results_like(func, args, kwargs) if name.removesuffix("_") in RULES else None
            # What does not fit the pending chain may still begin the next.
            for _ in range(2 if likes else 0):
                with contextlib.suppress(DoesNotFitError):
                    return self._defer(name, likes, args, kwargs)
                self.flush()
            self.flush()
            return func(*args, **kwargs)

    def _results_like(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Give meta tensors like the operator's results, or `None` if a chain cannot compute them."""
        leaves, structure = pytree.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not all(map(self._is_readable, tensors)) or "out" in kwargs or "reduce" in kwargs:
            return None
        if kwargs.get("device") not in (None, self._device) or any(type(leaf) is complex for leaf in leaves):
            return None
        described: Any = tuple(
            (Tensor, leaf.dtype, leaf.shape, leaf.stride())
            if isinstance(leaf, Tensor)
            else (type(leaf), leaf)
            for leaf in leaves
        )
        return _meta_results(func, structure, described)

    def _is_readable(self, tensor: Tensor) -> bool:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        return is_plain and tensor.device == self._device and 0 < tensor.numel() <= _MAX_ELEMENTS

    def _defer(self, name: str, likes: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        pending, is_in_place = self._pending.copy(), name.endswith("_")
        if is_in_place and not pending.is_whole(args[0]):
            raise DoesNotFitError
        make = Builder(pending, likes[0])
        reads, settings = pytree.tree_map_only(Tensor, pending.read, (args, kwargs))
        try:
            results = RULES[name.removesuffix("_")](make, *reads, **settings)
        except TypeError:
            # Another overload has other parameters.
            results = None
        if results is None:
            raise DoesNotFitError
        stored = [make.result(*pair) for pair in zip(outputs_of(results), likes, strict=True)]
        outputs = [args[0]] if is_in_place else [self._empty(like) for like in likes]
        for output, result in zip(outputs, stored, strict=True):
            pending.promise(output, result)
        self._pending = pending
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _empty(self, like: Tensor) -> Tensor:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=self._device)


@functools.lru_cache(maxsize=4096)
def _meta_results(func: Any, structure: pytree.TreeSpec, described: tuple[Any, ...]) -> Any:
    """Every block asks the same, and torch's meta kernels are slow."""
    leaves = [
        torch.empty_strided(*rest[1:], dtype=rest[0], device="meta") if kind is Tensor else rest[0]
        for kind, *rest in described
    ]
    args, kwargs = pytree.tree_unflatten(leaves, structure)
    likes = outputs_of(func(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs)))
    name = func.overloadpacket.__name__.removesuffix("_")
    dtypes = (*FLOATS, torch.bool) if name in _NOT_ARITHMETIC else FLOATS
    is_small = all(0 < like.numel() <= _MAX_ELEMENTS and _is_dense(Layout.of(like)) for like in likes)
    return likes if is_small and likes[0].dtype in dtypes else None


def _is_dense(layout: Layout) -> bool:
    axes = sorted(zip(layout.shape, layout.strides, strict=True), key=lambda axis: -axis[1])
    return Layout(tuple(size for size, _ in axes), tuple(stride for _, stride in axes)).is_contiguous


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class _ForeignKernels(TorchFunctionMode):
    """A kernel that torch does not know of, such as Triton's, shows only by asking for a tensor's address."""

    def __init__(self, deferring: Deferring) -> None:
        super().__init__()
        self._deferring = deferring

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS_MEMORY:
            self._deferring.flush()
        return func(*args, **(kwargs or {}))
