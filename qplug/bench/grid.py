"""What a benchmark runs: a grid of single layers, as plain data. Importing this imports no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from qplug.results import Case, ReportKind, Result
from qplug.variants.syntax import parse_variant


@dataclass(frozen=True)
class GridCell:
    """One case of a grid.

    case: what the report calls it.
    layer: what the grid's maker needs to build the layer. Neighbouring cells that agree in `layer` and
        `options` share one layer, so let the rows vary fastest.
    rows: the input's shape without its last dimension, such as (m,) or (batch, seq_len).
    options: by backend, options that its variants get in this cell, such as {"bsr": "block=64"}.
    """

    case: Case
    layer: Case
    rows: tuple[int, ...]
    options: Mapping[str, str] = field(default_factory=dict)

    def spell(self, variant: str) -> str:
        """The variant with this cell's options."""
        options = self.options.get(parse_variant(variant).backend)
        return f"{variant}:{options}" if options else variant


@dataclass(frozen=True)
class Grid:
    """`maker` names a `qplug.bench.layers.Maker` as "module:function". Only workers import it.

    folders: those that the cells' layers are read from.
    """

    kind: ReportKind
    maker: str
    cells: tuple[GridCell, ...]
    folders: tuple[str, ...] = ()


@dataclass(frozen=True)
class Bench:
    """Run one variant's whole grid."""

    grid: Grid
    variant: str
    device: str | None
    dtype: str | None
    seed: int
    repeats: int | None


@dataclass(frozen=True)
class CellResult:
    cell: int
    result: Result
