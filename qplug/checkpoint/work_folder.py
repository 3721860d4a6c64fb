"""Where a command keeps its finished layers until the result is written. Importing this imports no torch."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qplug.checkpoint.staging import WORK, locked
from qplug.errors import CheckpointError

# The suffix of a file of finished layers.
PART = ".layers"


def work_folder(out: Path) -> Path:
    """Name the folder for what is to be written at `out`. It is on the same disk."""
    target = out.resolve()
    has_no_beside = target.is_dir() and (os.path.ismount(target) or not os.access(target.parent, os.W_OK))
    return target / WORK if has_no_beside else target.with_name(f".{target.name}{WORK}")


def parts_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{PART}"))


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other commands out of the folder. It goes afterwards, unless it has finished layers."""
    try:
        with locked(folder, wait=False):
            # A kill may have left a file half written.
            for path in set(folder.glob("[!.]*")).difference(parts_in(folder)):
                path.unlink()
            yield
    finally:
        with suppress(OSError):
            folder.rmdir()


def tidy(folder: Path) -> None:
    """Clear up after a worker that was killed, unless another is at work there."""
    with suppress(OSError, CheckpointError):
        if folder.is_dir():
            with claimed(folder):
                pass
