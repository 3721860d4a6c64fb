"""Writes a package whose weights are indices into tables."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import qplug
from qplug_coreml.kmeans import Halves, cluster
from qplug_coreml.package import Package, Palette
from qplug_coreml.weights import Weight

NO_SMALLER = "its tables would outweigh the saving"
_HALF_BITS = 16


@dataclass
class Tally:
    """Of the palettized weights: their `values`, and the `ungrouped`, whose channels form no groups."""

    palettized: int = 0
    values: int = 0
    ungrouped: int = 0
    skipped: Counter[str] = field(default_factory=Counter)


def find_palette(values: Halves, nbits: int, axis: int, groups: int) -> Palette:
    """Cut `values` into `groups` equal parts along `axis`, and find a table for each."""
    tables, indices = zip(*(cluster(part, 2**nbits) for part in np.split(values, groups, axis)), strict=True)
    return Palette(np.stack(tables), np.concatenate(indices, axis), axis)


def palettize(
    source: Package, weights: Mapping[str, Weight], folder: Path, nbits: int | None, group_size: int | None
) -> Tally:
    """Copy `source` to `folder` with `weights` palettized. Every other constant keeps its bytes."""
    tally = Tally()

    def palette_for(name: str) -> Palette | None:
        if nbits is None or name not in weights:
            return None
        values, axis = source.read(name), weights[name].axis
        if not np.isfinite(values).all():
            parameter = next(iter(weights[name].sources))
            raise qplug.QplugError(f"{parameter} holds NaN or infinity; check the model's checkpoint")
        channels = values.shape[axis]
        groups, left_over = divmod(channels, group_size or channels)
        # Core ML needs equal groups. Skipping would leave an embedding such as BERT's 30,522 rows in FP16.
        groups = 1 if left_over else groups
        if groups * 2**nbits * _HALF_BITS >= values.size * (_HALF_BITS - nbits):
            tally.skipped[NO_SMALLER] += 1
            return None
        tally.palettized += 1
        tally.values += values.size
        tally.ungrouped += bool(left_over)
        return find_palette(values, nbits, axis, groups)

    # Written aside, so that what bears a package's name is always whole.
    with tempfile.TemporaryDirectory(dir=folder.parent) as aside:
        partial = Path(aside, "partial")
        source.write(partial, palette_for)
        partial.rename(folder)
    return tally
