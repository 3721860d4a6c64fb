"""Sizes and launches `by_token.cu`, which serves a very few tokens in two launches."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from qplug_kernels.decoder.terms import RmsNorm
from qplug_kernels.experts.projection import SOURCES, Projection, ProjectionField
from qplug_kernels.experts.routing import PicksField, pick_macros, picks_field
from qplug_kernels.experts.terms import Picks, Storage
from qplug_kernels.runtime import DeviceInfo, KernelSpec, device_info
from qplug_kernels.runtime.overlapped import launch_overlapped, one_block_each
from qplug_kernels.runtime.params import ceil_div, floats, integers, pointers, structure
from qplug_kernels.weight_only.layout import BAND

_SOURCE = SOURCES / "by_token.cu"
_WARPS = 16

_Params = structure(
    "ByTokenParams",
    [("projection", ProjectionField), ("picks", PicksField)],
    pointers("input norm_weight addend output"),
    floats("norm_epsilon norm_offset"),
    integers("output_rows row_blocks"),
)


@dataclass(frozen=True)
class TokenTile:
    """Each of `output_rows` has `row_blocks` blocks, and each of those takes up to `bands` of `rows` picks.

    A pick has `splits` warps, which keep `depth` slices on their way.
    """

    combines: bool
    output_rows: int
    row_blocks: int
    bands: int
    rows: int
    splits: int
    depth: int

    @classmethod
    def fitting(
        cls, projection: Projection, tokens: int, picks: int, combines: bool, device: DeviceInfo
    ) -> TokenTile | None:
        """The one with the deepest rings in half a multiprocessor, or else in a whole one, if any fits."""
        storage, (rows, output_rows) = (
            projection.storage,
            (picks, tokens) if combines else (1, tokens * picks),
        )
        if rows > _WARPS:
            return None
        row_blocks = max(1, device.multiprocessors // output_rows)
        bands, warp_slices = (
            ceil_div(storage.channels, BAND * row_blocks),
            ceil_div(storage.slices, _WARPS // rows),
        )
        bare = cls(combines, output_rows, row_blocks, bands, rows, ceil_div(storage.slices, warp_slices), 0)
        fixed, one = (
            replace(bare, depth=depth).shared_bytes(storage, projection.sources) for depth in (0, 1)
        )
        depths = ((room - fixed) // (one - fixed) for room in (device.half_shared_bytes, device.shared_bytes))
        depth = next((each for each in depths if each > 0), None)
        return None if depth is None else replace(bare, depth=min(depth, bands * warp_slices))

    def shared_bytes(self, storage: Storage, sources: int) -> int:
        """The size of `Storage` in the kernel."""
        ring, sums = self.depth * sources * storage.slot_bytes, self.bands * sources * BAND * 4
        return self.rows * self.splits * (ring + 128 * ceil_div(storage.slices, self.splits) + sums + 4)

    def spec(self, projection: Projection, picks: Picks, with_norm: bool) -> KernelSpec:
        own = (
            ("SPLITS", self.splits),
            ("BANDS", self.bands),
            ("DEPTH", self.depth),
            ("COMBINES", self.combines),
        )
        sizes = ("FEATURES", projection.storage.features), ("RMS_NORM", with_norm)
        return KernelSpec(_SOURCE, "by_token", (*projection.macros, *own, *sizes, *pick_macros(picks)))

    def run(
        self,
        projection: Projection,
        x: Tensor,
        picks: Picks,
        norm: RmsNorm | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """Map [tokens, K] to [tokens * picks, N], or if it combines, [tokens * picks, K] to [tokens, N]."""
        output = x.new_empty(self.output_rows, projection.outputs)
        needed = self.shared_bytes(projection.storage, projection.sources)
        blocks, shared_bytes = one_block_each(
            self.output_rows * self.row_blocks, needed, device_info(x.device)
        )
        weight, epsilon, offset = RmsNorm.fields(norm)
        launch_overlapped(
            self.spec(projection, picks, norm is not None),
            x.device,
            _Params,
            blocks,
            32 * self.rows * self.splits,
            shared_bytes,
            projection=projection.field,
            picks=picks_field(picks),
            input=x,
            norm_weight=weight,
            addend=addend,
            output=output,
            norm_epsilon=epsilon,
            norm_offset=offset,
            output_rows=self.output_rows,
            row_blocks=self.row_blocks,
        )
        return output
