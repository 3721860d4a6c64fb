"""Frees a buffer that the layer's runner holds in another layout, until something uses the buffer again."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from qplug.layers.runner_cache import RunnerCache

# Questions that need no values.
_METADATA = frozenset(
    {
        *("device", "dtype", "is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "layout", "nbytes"),
        *("ndim", "requires_grad", "shape", "__len__", "dim", "element_size", "is_floating_point", "numel"),
        "size",
    }
)


class FreedTensor(Tensor):
    """Holds no memory. Any use of its values turns it into the plain tensor that it stands for, in place.

    The runner is then dropped, so the weights are still held once, and a write to them is never lost.
    """

    qplug_is_freed = True

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        first = _freeing_of(args[0]) if args else None
        if first and name in _METADATA:
            return func(first.outline, *args[1:], **kwargs)
        for tensor in args[:1] if first else tree_leaves((args, kwargs)):
            if freeing := _freeing_of(tensor):
                freeing.undo(tensor)
        return func(*args, **kwargs)


class _Freeing:
    def __init__(self, tensor: Tensor, restore: Callable[[], Tensor], cache: RunnerCache) -> None:
        self.outline = tensor.new_empty(()).expand(tensor.shape)
        self._restore, self._cache = restore, cache
        # If a state dict or another layer keeps the memory alive, the buffer goes on sharing it.
        self._storage, self._offset = weakref.ref(tensor.untyped_storage()), tensor.storage_offset()

    def undo(self, freed: Tensor) -> None:
        with self._cache.lock, torch.inference_mode(False), torch._C.DisableTorchFunction():
            if isinstance(freed, FreedTensor):
                if (storage := self._storage()) is None:
                    freed.data = self._restore()
                else:
                    flat = self.outline.new_empty(0).set_(storage, self._offset, [self.outline.numel()], [1])
                    freed.data = flat.view(self.outline.shape)
                freed.__class__ = Tensor  # type: ignore[assignment]
                del vars(freed)["_freeing"]
                self._cache.clear()


def _freeing_of(value: object) -> _Freeing | None:
    return vars(value).get("_freeing") if isinstance(value, Tensor) else None


def free_buffer(buffers: dict[str, Any], name: str, runner: object, cache: RunnerCache) -> None:
    """Does nothing unless the runner's `restore` gives the buffer back bit for bit."""
    restore, tensor = getattr(runner, "restore", None), buffers[name]
    if restore is None or cache.keeps_buffers or not tensor.is_cpu or not torch.equal(restore(), tensor):
        return
    # Empty, so that code which bypasses `__torch_function__` fails and does not read wrong values.
    freed = tensor.new_empty(0).as_subclass(FreedTensor)
    vars(freed)["_freeing"] = _Freeing(tensor, restore, cache)
    buffers[name] = freed


def held_tensors(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None and not isinstance(tensor, FreedTensor)]


def freed_bytes(tensors: Iterable[Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, FreedTensor))
