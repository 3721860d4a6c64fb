"""Brings a model that was written aside into `--out`, beside its recipe and report. This imports no torch."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qplug.checkpoint.export_folder import CONFIGURATIONS
from qplug.checkpoint.folder import replacing
from qplug.checkpoint.ownership import set_aside
from qplug.checkpoint.staging import flush


@contextmanager
def waiting_room(out: Path, purpose: str = "tuned") -> Iterator[Path]:
    """Give a path for a new, hidden folder in `out`. It goes again, as does one that a killed search left."""
    room = out / f".qplug-{purpose}"
    shutil.rmtree(room, ignore_errors=True)
    room.mkdir(parents=True)
    try:
        yield room / "model"
    finally:
        shutil.rmtree(room, ignore_errors=True)


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def deliver(folder: Path, out: Path, *, is_export: bool) -> None:
    """Move what is in `folder` to `out`. A checkpoint replaces an earlier one, and an export nothing."""
    # Other programs take a folder with a configuration for a whole model.
    products = sorted(folder.iterdir(), key=lambda each: each.name in CONFIGURATIONS)
    if is_export:
        set_aside(out, [each.name for each in products])
        _move(products, out)
        flush(out)
        return
    with replacing(out, keep_results=True) as staging:
        _move(products, staging)


def _move(products: list[Path], folder: Path) -> None:
    for product in products:
        product.rename(folder / product.name)
