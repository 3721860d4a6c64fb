"""Runs a block's own `forward`, and notes what it does to tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from qplug_fusion.traced.graph import Buffer, Call, Graph, Layout, Pieces, Product, View, outputs_of

CONSTANT_TYPES = (type(None), bool, int, float, str, torch.dtype, torch.device)
# Beyond this a module is no block, and walking its graph would exhaust the stack.
_MAX_OPERATIONS = 300
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class UnrecordableError(Exception):
    """The call does something that a replay would get wrong."""


def record(
    forward: Callable[[], Any],
    tensors: Sequence[Tensor],
    whole_modules: Sequence[nn.Module],
    layer_norms: Sequence[nn.LayerNorm],
) -> tuple[Any, Graph | None]:
    """The call's result, and its graph if that tells all.

    tensors: all that it may read. `whole_modules` are noted as one operation each.
    layer_norms: the modules to name with an operator that applies their weights.
    """
    recorder = _Recorder(tensors, layer_norms)
    with recorder.noting_calls_of(whole_modules), recorder:
        result = forward()
    try:
        return result, recorder.finish(result)
    except UnrecordableError:
        return result, None


class _Recorder(TorchDispatchMode):
    def __init__(self, tensors: Sequence[Tensor], layer_norms: Sequence[nn.LayerNorm]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # The latest contents of each storage. A view of another dtype counts as a buffer of its own.
        self._latest: dict[tuple[StorageWeakRef, torch.dtype], Buffer] = {}
        self._sources: dict[Buffer, int] = {}
        self._fault: UnrecordableError | None = None
        self._operations = 0
        self._layer_norms = layer_norms
        for place, tensor in enumerate(tensors):
            if _key(tensor) not in self._latest:
                self._sources[self._write(tensor, None)] = place
        self._given = {storage for storage, _ in self._latest}

    @contextlib.contextmanager
    def noting_calls_of(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        def call_whole(module: nn.Module, args: Any, kwargs: Any) -> Any:
            with _disable_current_modes():
                result = type(module).forward(module, *args, **kwargs)
                with self._catching():
                    self._note_module(module, args, kwargs, result)
            return result

        before = [vars(module).get("forward") for module in modules]
        try:
            for module in modules:
                vars(module)["forward"] = lambda *args, _own=module, **kwargs: call_whole(_own, args, kwargs)
            yield
        finally:
            for module, forward in zip(modules, before, strict=True):
                del vars(module)["forward"]
                vars(module).update({"forward": forward} if forward else {})

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Outside inference mode, autograd has taken these apart already.
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func is torch.ops.aten.mul.Tensor and all(map(_is_plain_complex, args)):
            with self:
                return _multiply_by_parts(*args)
        result = func(*args, **kwargs)
        with self._catching():
            self._note_operator(func, args, kwargs, result)
        return result

    def finish(self, result: Any) -> Graph:
        leaves, structure = pytree.tree_flatten(result)
        if self._fault or not all(isinstance(leaf, (Tensor, *CONSTANT_TYPES)) for leaf in leaves):
            raise self._fault or UnrecordableError("it returns an object")
        known = self._given | {_key(leaf)[0] for leaf in leaves if isinstance(leaf, Tensor)}
        if not all(storage.expired() or storage in known for storage, _ in self._latest):
            raise UnrecordableError("it keeps a tensor somewhere, which a replay would not")
        graph = Graph(self._sources, self._views(leaves), structure)
        if not all(map(_is_filled, graph.buffers())):
            raise UnrecordableError("it fills a tensor by a kernel that torch does not know of")
        return graph

    @contextlib.contextmanager
    def _catching(self) -> Iterator[None]:
        """The call itself must run on."""
        try:
            yield
        except UnrecordableError as fault:
            self._fault = fault.with_traceback(None)

    def _note_module(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if len(args) != 1 or kwargs or not isinstance(result, Tensor) or _key(result) in self._latest:
            raise UnrecordableError("a layer is called in an unusual way")
        if getattr(module, "fusable", False):
            self._write(result, Product(module, self._view(args[0])))
        else:
            self._note_call(Call(module, self._views(args), {}), result)

    def _note_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name, tags = func.overloadpacket.__name__, set(func.tags)
        is_random = torch.Tag.nondeterministic_seeded in tags and "attention" not in name
        goes_to_host = name == "_to_copy" and result.device != args[0].device
        self._operations += not func.is_view
        if is_random or goes_to_host or tags & _READS_VALUES or self._operations > _MAX_OPERATIONS:
            raise UnrecordableError(f"it calls {name}")
        if torch.Tag.inplace_view in tags:
            return
        if name in ("empty", "empty_like", "empty_strided", "new_empty"):
            self._write(result, Pieces(()))
        elif name in ("cat", "stack"):
            self._write(result, self._joined(result, args[0], args[1] if len(args) > 1 else 0))
        elif func._schema.is_mutable:
            self._note_change(func, args, kwargs)
        else:
            norm = self._layer_norm(*args[2:]) if name == "native_layer_norm" else None
            self._note_call(Call(func, self._views(args), self._views(kwargs), layer_norm=norm), result)

    def _layer_norm(self, weight: Tensor | None, bias: Tensor | None, eps: float) -> nn.LayerNorm | None:
        alike = (norm for norm in self._layer_norms if norm.weight is weight and norm.bias is bias)
        return next((norm for norm in alike if weight is not None and norm.eps == eps), None)

    def _note_call(self, call: Call, result: Any) -> None:
        for index, leaf in enumerate(outputs_of(result)):
            if isinstance(leaf, Tensor) and _key(leaf) not in self._latest:
                call.results[index] = self._write(leaf, call, index)

    def _note_change(self, func: Any, args: Any, kwargs: Any) -> None:
        """A change in place makes a new buffer, so that readers of the old one still get the old values."""
        name, target = func.overloadpacket.__name__, args[0]
        if not (name.endswith("_") and isinstance(target, Tensor)):
            raise UnrecordableError(f"it calls {name}")
        storage, old = _key(target)[0], self._latest.get(_key(target))
        if old is None or storage in self._given or sum(key[0] == storage for key in self._latest) > 1:
            raise UnrecordableError("it changes a tensor that is not its own")
        if name == "copy_" and isinstance(old.maker, Pieces) and not _is_filled(old):
            pieces = (*old.maker.pieces, (Layout.of(target), self._view(args[1])))
            self._latest[_key(target)] = Buffer(old.dtype, old.layout, Pieces(pieces))
            return
        pure = getattr(getattr(torch.ops.aten, name[:-1], None), func._overloadname, None)
        call = Call(pure, self._views(args), self._views(kwargs))
        # With operands of other dtypes, the pure operator's result would have another one.
        if pure is None or not call.args[0].is_whole or len({view.buffer.dtype for view in call.reads}) > 1:
            raise UnrecordableError(f"it calls {name}")
        call.results[0] = self._write(target, call)

    def _joined(self, result: Tensor, parts: Sequence[Tensor], axis: int) -> Pieces:
        layout, pieces = Layout.of(result), []
        for part in (part for part in parts if part.numel()):
            part = part.unsqueeze(axis) if part.ndim < result.ndim else part
            stride = layout.strides[axis]
            pieces.append((layout.with_axis(axis, part.shape[axis], stride), self._view(part)))
            layout = layout.moved(part.shape[axis] * stride)
        return Pieces(tuple(pieces))

    def _write(self, tensor: Tensor, maker: Call | Product | Pieces | None, index: int = 0) -> Buffer:
        buffer = self._latest[_key(tensor)] = Buffer(tensor.dtype, Layout.of(tensor), maker, index)
        return buffer

    def _views(self, tree: Any) -> Any:
        return pytree.tree_map_only(Tensor, self._view, tree)

    def _view(self, tensor: Tensor) -> View:
        buffer = self._latest.get(_key(tensor))
        if buffer is None or tensor.is_conj():
            raise UnrecordableError("it reads a tensor that is neither an argument nor the block's")
        layout = Layout.of(tensor)
        return buffer.whole if layout == buffer.layout else View(buffer, layout)


def _is_plain_complex(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.complex64 and not value.is_conj()


def _multiply_by_parts(left: Tensor, right: Tensor) -> Tensor:
    """Spell a complex product in real arithmetic, which a formula can take on. Rotary embeddings use one."""
    (a, b), (c, d) = (torch.view_as_real(each).unbind(-1) for each in (left, right))
    return torch.view_as_complex(torch.stack([a * c - b * d, a * d + b * c], dim=-1))


def _key(tensor: Tensor) -> tuple[StorageWeakRef, torch.dtype]:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        raise UnrecordableError("it reads a special kind of tensor")
    return StorageWeakRef(tensor.untyped_storage()), tensor.dtype


def _is_filled(buffer: Buffer) -> bool:
    maker = buffer.maker
    return not isinstance(maker, Pieces) or sum(place.size for place, _ in maker.pieces) == buffer.layout.size
