"""Has the libraries load a checkpoint so that its weights lie in files, and not in memory.

transformers and diffusers leave a tensor mapped in its checkpoint if they can use it as it is. This takes
care of the others: stacked experts, cast weights, and the layers that hold another tool's codes.
"""

from __future__ import annotations

import mmap
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode

from qplug.compress.disk_store import DiskStore
from qplug.compress.memory import is_mapped
from qplug.measure.room import data_limit

# Under `ulimit -d`, the libraries' own mappings may take this share of the limit.
_MAX_PRIVATE_SHARE = 1 / 8


@contextmanager
def mapping_files(hear: Callable[[int], None] = lambda total: None) -> Iterator[None]:
    """Lets checkpoints of any size be mapped. `hear` gets the bytes of all files before each is mapped.

    safetensors and `torch.load` ask torch for a private mapping that may be written. That is best, since
    some models write to their weights, but a limit on memory may count all of it. It is then made read-only.
    """
    private, limit = torch.UntypedStorage.from_file, data_limit()
    sizes: dict[str, int] = {}

    def from_file(filename: str, shared: bool = False, nbytes: int = 0) -> Any:
        if shared:
            return private(filename, shared, nbytes)
        sizes[os.fspath(filename)] = nbytes
        hear(total := sum(sizes.values()))
        if limit is not None and total > _MAX_PRIVATE_SHARE * limit:
            return _read_only(Path(filename))
        try:
            return private(filename, shared, nbytes)
        except RuntimeError:
            # Linux refuses a private mapping that is larger than all of its memory.
            return _read_only(Path(filename))

    with mock.patch.object(torch.UntypedStorage, "from_file", staticmethod(from_file)):
        yield


@contextmanager
def loading_into(store: DiskStore) -> Iterator[None]:
    """Gives the store each parameter and buffer that a module gets meanwhile."""

    def keep(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        if tensor is not None:
            store.keep(tensor)

    with ExitStack() as stack:
        # transformers' threads would read and cast far ahead.
        stack.enter_context(default_variables({"HF_DEACTIVATE_ASYNC_LOAD": "1"}))
        stack.enter_context(modules.register_module_parameter_registration_hook(keep))
        stack.enter_context(modules.register_module_buffer_registration_hook(keep))
        stack.enter_context(_Converting(store))
        yield
    store.catch_up()


@contextmanager
def default_variables(values: Mapping[str, str]) -> Iterator[None]:
    """Sets those of these environment variables that the user has not."""
    added = {name: value for name, value in values.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


class _Converting(TorchFunctionMode):
    """Joins mapped tensors straight into a file, since one block's experts may not fit in memory."""

    def __init__(self, store: DiskStore) -> None:
        super().__init__()
        self._store = store

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.stack, torch.cat) and args and "out" not in kwargs and _are_stored(args[0]):
            room = self._store.room_for(sum(part.numel() for part in args[0]), args[0][0].dtype)
            kwargs = kwargs if room is None else kwargs | {"out": room}
        result = func(*args, **kwargs)
        # accelerate, through which diffusers loads, moves each new parameter and registers none.
        return self._store.keep(result) if func is Tensor.to and isinstance(result, nn.Parameter) else result


def _are_stored(parts: Any) -> bool:
    is_plain = all(is_mapped(part) and not part.requires_grad for part in parts)
    return is_plain and len({part.dtype for part in parts}) == 1


def _read_only(path: Path) -> torch.UntypedStorage:
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        values = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=torch.uint8)
    return values.untyped_storage()
