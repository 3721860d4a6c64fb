"""The row of a backend that writes the whole model for another runtime. It holds no time taken in torch."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from qplug.errors import PluginError
from qplug.records import Export, Settings, Skip, Workload
from qplug.results import LayerCounts, Result
from qplug.run.row import Row
from qplug.variants.resolve import resolve_variant

DEFAULT_REPEATS = 20


def export(
    variant: str,
    workload: Workload | None,
    settings: Settings,
    destination: Path,
    scratch: Path,
    repeats: int | None,
) -> Result:
    """`destination` is emptied first, and removed if nothing is written there."""
    resolved = resolve_variant(variant)
    shared = scratch / f"backend-{resolved.plugin.name}"
    shared.mkdir(exist_ok=True)
    shutil.rmtree(destination, ignore_errors=True)
    destination.mkdir(parents=True)
    try:
        product = resolved.plugin.hook.qplug_export_model(
            workload=workload,
            options=resolved.options,
            destination=destination,
            scratch=shared,
            settings=settings,
            repeats=DEFAULT_REPEATS if repeats is None else repeats,
        )
    finally:
        with contextlib.suppress(OSError):
            destination.rmdir()
    if isinstance(product, Skip):
        return Result(variant, "skipped", product.reason)
    if not isinstance(product, Export):
        raise PluginError(f"qplug_export_model must return an Export or a Skip, not {type(product).__name__}")
    row = Row(
        variant,
        product.implementation,
        None if product.quantized is None else LayerCounts(product.quantized, product.skipped),
        random_weights=workload is not None and workload.random_weights,
        absent=dict(product.absent),
        warnings=list(product.warnings),
    )
    row.add_foreign(product.metrics)
    if row.layers and "coverage" not in row.metrics:
        row.absent.setdefault("coverage", "the backend does not report it")
    return row.result()
