"""Sizes and launches `by_token.cu`, which serves a very few tokens in two launches."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from qplug_kernels.decoder.terms import RmsNorm
from qplug_kernels.experts.projection import SOURCES, Projection, ProjectionField
from qplug_kernels.experts.routing import PicksField, pick_fields, pick_macros
from qplug_kernels.experts.terms import Picks
from qplug_kernels.runtime import KernelSpec
from qplug_kernels.runtime.overlapped import launch_overlapped
from qplug_kernels.runtime.params import ceil_div, floats, pointers, structure
from qplug_kernels.weight_only.layout import BAND

MAX_PICKS = 16
# A block's rings take about this much, by whether it combines. Both projections then fit side by side.
_RING_BYTES = {False: 36 * 1024, True: 72 * 1024}

_Params = structure(
    "ByTokenParams",
    [("projection", ProjectionField), ("picks", PicksField)],
    pointers("input norm_weight addend output"),
    floats("norm_epsilon norm_offset"),
)


@dataclass(frozen=True)
class TokenTile:
    """A block has `rows` picks, with `splits` warps for each that keep `depth` slices on their way."""

    combines: bool
    rows: int
    splits: int
    depth: int
    resident: int = 1

    @classmethod
    def fitting(cls, projection: Projection, picks: int, combines: bool) -> TokenTile:
        storage, rows = projection.storage, picks if combines else 1
        splits = max(1, min(MAX_PICKS // rows, 8, storage.slices // (2 if combines else 4)))
        depth = max(2, _RING_BYTES[combines] // (rows * splits * projection.sources * storage.slot_bytes))
        resident = max(1, 768 // (32 * rows * splits))
        return cls(combines, rows, splits, min(depth, ceil_div(storage.slices, splits)), resident)

    def shared_bytes(self, projection: Projection) -> int:
        storage = projection.storage
        ring = self.depth * projection.sources * storage.slot_bytes
        return self.rows * self.splits * (ring + 128 * ceil_div(storage.slices, self.splits))

    def spec(self, projection: Projection, picks: Picks, with_norm: bool) -> KernelSpec:
        own = {
            "SPLITS": self.splits,
            "DEPTH": self.depth,
            "RESIDENT": self.resident,
            "COMBINES": self.combines,
        }
        macros = projection.macros | own | {"FEATURES": projection.storage.features, "RMS_NORM": with_norm}
        return KernelSpec(SOURCES / "by_token.cu", "by_token", (*macros.items(), *pick_macros(picks)))

    def run(
        self,
        projection: Projection,
        x: Tensor,
        picks: Picks,
        norm: RmsNorm | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """Map [tokens, K] to [tokens * picks, N], or if it combines, [tokens * picks, K] to [tokens, N]."""
        rows = len(x) // picks.per_token if self.combines else len(x) * picks.per_token
        output = x.new_empty(rows, projection.outputs)
        launch_overlapped(
            self.spec(projection, picks, norm is not None),
            x.device,
            _Params,
            (ceil_div(projection.storage.channels, BAND), rows, 1),
            32 * self.rows * self.splits,
            self.shared_bytes(projection),
            projection=projection.field,
            picks=pick_fields(picks),
            input=x,
            addend=addend,
            output=output,
            **RmsNorm.fields(norm),
        )
        return output
