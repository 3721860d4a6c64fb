"""Keeps tensors in mapped files, whose pages the system reads and drops as it needs to."""

from __future__ import annotations

import mmap
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.serialization import config

from qplug.compress.heap import return_freed_memory
from qplug.compress.memory import is_in_memory
from qplug.errors import UsageError
from qplug.measure.metrics import size
from qplug.measure.room import free_disk, free_memory

# So much may gather in memory before it is written out, so a small model never touches the disk.
HELD_BYTES = 2**25
# Norms and the like weigh nothing, and some buffers must stay free to grow.
_MIN_BYTES = 2**14
# Linux allows a process 65,530 mappings, so later files are at least this share of all before them.
_MIN_FILE_SHARE = 1 / 1000

_configured = config.patch  # type: ignore[attr-defined]


class DiskStore:
    """Moves CPU tensors to nameless files in `folder`. Each file goes when the last of its tensors does.

    The tensors stay ordinary ones, which may be written to. Where the disk is the scarcer, they stay in
    memory, and where both are full it raises `UsageError`.
    """

    def __init__(self, folder: Path, held_bytes: int | None = None) -> None:
        self._folder = folder
        self._held_bytes = HELD_BYTES if held_bytes is None else held_bytes
        self._waiting: list[weakref.ref[Tensor]] = []
        self._new_bytes = 0
        self._files: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._written = 0

    @property
    def bytes_on_disk(self) -> int:
        return sum(self._files.values())

    def keep(self, tensor: Tensor) -> Tensor:
        """Give the tensor back. It moves during a later call, once no other tensor shares its memory."""
        if is_in_memory(tensor) and tensor.nbytes >= _MIN_BYTES:
            self.catch_up()
            self._waiting.append(weakref.ref(tensor))
            self._new_bytes += tensor.nbytes
        return tensor

    def catch_up(self) -> None:
        """Move the tensors that are waiting, if they are worth a file."""
        if not self._is_worth_a_file(self._new_bytes):
            return
        alive = {
            id(each): each for ref in self._waiting if (each := ref()) is not None and is_in_memory(each)
        }
        ready = [alive.pop(key) for key in list(alive) if _is_alone(alive[key])]
        self._waiting, self._new_bytes = list(map(weakref.ref, alive.values())), 0
        if not (ready and self._takes(sum(each.nbytes for each in ready))):
            return
        with tempfile.NamedTemporaryFile(dir=self._folder) as file, _configured("save.compute_crc32", False):
            torch.save([each.detach() for each in ready], file.name)
            for tensor, mapped in zip(ready, load_mapped(Path(file.name)), strict=True):
                tensor.data = self._counted(mapped)
        return_freed_memory()

    def room_for(self, count: int, dtype: torch.dtype) -> Tensor | None:
        """Give an empty tensor that can grow to `count` elements in a file, or `None` to use the memory."""
        if not (self._is_worth_a_file(count * dtype.itemsize) and self._takes(count * dtype.itemsize)):
            return None
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:
            whole = torch.from_file(file.name, shared=True, size=count, dtype=dtype, device="cpu")
        return self._counted(whole).resize_(0)

    def _is_worth_a_file(self, count: int) -> bool:
        return count > max(self._held_bytes, _MIN_FILE_SHARE * self._written)

    def _takes(self, count: int) -> bool:
        """The result needs the disk too, so the memory is used before the store takes half of that."""
        disk, memory = free_disk(self._folder), free_memory()
        if max(disk, memory) < 2 * count:
            raise UsageError(
                f"there is no room for more than {size(self.bytes_on_disk)} of converted weights: the disk "
                f"of {self._folder} has {size(disk)} free, and the memory {size(memory)}; make room, or "
                "write to another disk"
            )
        return disk >= min(memory, self.bytes_on_disk + 2 * count)

    def _counted(self, mapped: Tensor) -> Tensor:
        self._files[mapped.untyped_storage()] = mapped.nbytes
        self._written += mapped.nbytes
        return mapped


def load_mapped(path: Path) -> Any:
    """Map what `torch.save` wrote. Its tensors are aligned as torch's own are, so products round alike."""
    # A private mapping would count against `ulimit -d`.
    with _configured("load.mmap_flags", mmap.MAP_SHARED):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _is_alone(tensor: Tensor) -> bool:
    """Whether no view would be left behind by a move. The storage's Python object is its other user."""
    storage = tensor.untyped_storage()
    return tensor.nbytes == storage.nbytes() and torch._C._storage_Use_Count(storage._cdata) == 2
