"""How much more memory and disk this process may take."""

from __future__ import annotations

import contextlib
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from qplug.errors import UsageError
from qplug.measure.metrics import size

# For each version of Linux's control groups: the controller's name, its folder, and the file of its limit.
_CONTROL_GROUPS = (("", "", "memory.max"), ("memory", "memory", "memory.limit_in_bytes"))
_HOST = torch.device("cpu")


def free_disk(folder: Path) -> int:
    return shutil.disk_usage(folder).free


def free_memory(device: torch.device = _HOST) -> int:
    """On the host, the least that the machine, a container and `ulimit -d` leave. Mapped files take none."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    own = psutil.Process().memory_info()
    amounts = [psutil.virtual_memory().available + psutil.swap_memory().free]
    amounts += [limit - (own.rss - own.shared) for limit in _group_limits()]
    if (limit := data_limit()) is not None:
        amounts.append(limit - getattr(own, "data", own.rss))
    return max(0, min(amounts))


def require_memory(needed: int, work: str, advice: str = "make room", device: torch.device = _HOST) -> None:
    """Raise `UsageError` with the amounts unless so many bytes are free. `work` is the message's subject."""
    if needed > (free := free_memory(device)):
        raise UsageError(
            f"{work} needs at least {size(needed)} of memory on {device}, but {size(free)} is free; {advice}"
        )


def data_limit() -> int | None:
    """Give the limit of `ulimit -d`, against which every private mapping that may be written counts."""
    limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    return None if limit == resource.RLIM_INFINITY else limit


def _group_limits() -> Iterator[int]:
    """psutil sees the whole machine, where a container or a job's scheduler has given out only a part."""
    memberships = Path("/proc/self/cgroup")
    lines = memberships.read_text().splitlines() if memberships.exists() else []
    groups = dict(line.split(":", 2)[1:] for line in lines)
    for controller, folder, name in _CONTROL_GROUPS:
        own = Path(groups.get(controller, "").lstrip("/"))
        for group in (own, *own.parents):
            # A group without a limit has no such file, or the word "max" in it.
            with contextlib.suppress(OSError, ValueError):
                yield int(Path("/sys/fs/cgroup", folder, group, name).read_text())
