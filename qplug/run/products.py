"""Replaces the exports that an earlier run left in `--out`, and loses none if the new one fails."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

from qplug.results import Result


def replacing(product: Path, export: Callable[[], list[Result]]) -> list[Result]:
    """Keep an earlier run's product aside while `export` runs, and put it back unless that succeeds."""
    # No row's file name has a tilde. If this one exists, a run was killed and left `product` unfinished.
    earlier = product.with_name(f"{product.name}~")
    if product.exists() and not earlier.exists():
        product.rename(earlier)
    shutil.rmtree(product, ignore_errors=True)
    results: list[Result] = []
    try:
        results = export()
    finally:
        if results and results[0].status == "ok":
            shutil.rmtree(earlier, ignore_errors=True)
        elif earlier.exists():
            shutil.rmtree(product, ignore_errors=True)
            earlier.rename(product)
    return results
