"""The tile shapes of both GEMM kernels and their launches. The sizes here mirror the CUDA sources'."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from qplug_kernels.runtime import (
    DeviceInfo,
    KernelSpec,
    Launch,
    TensorMap,
    TensorMapField,
    load_kernel,
    wgmma_function,
)
from qplug_kernels.runtime.params import ceil_div, integers, structure
from qplug_kernels.weight_only.layout import BAND, TILE_FEATURES
from qplug_kernels.weight_only.product import MAX_LAYERS, SOURCES, Layer, ProductField, ProductLaunch, Shape
from qplug_kernels.weight_only.unpacking import Unpacking

_SM80_WARPS, _SM90_WARPS = 4, 8
_SM80_STAGES, _SM90_MAX_STAGES = 4, 24
# A row of what TMA copies has at most 256 elements of 8 bytes.
_MAX_BOX_BYTES = 2048

_Sm80Params = structure("Sm80Params", [("product", ProductField)], integers("channel_tiles token_tiles"))
_Sm90Params = structure(
    "Sm90Params",
    [(name, TensorMapField * MAX_LAYERS) for name in ("weights", "scales")],
    [("input", TensorMapField), ("product", ProductField)],
    integers("channel_tiles token_tiles steps"),
)


def _operand_bytes(bands: int, tokens: int, unpacking: Unpacking, slices: int = 1) -> int:
    return slices * tokens * TILE_FEATURES * 2 + bands * unpacking.band_bytes(slices)


def _macros(shape: Shape, unpacking: Unpacking, **own: int) -> tuple[tuple[str, str | int], ...]:
    pairs = not any(width % 2 for width in shape.channels)
    return tuple((shape.macros() | unpacking.macros() | {"PAIRS": pairs} | own).items())


@dataclass(frozen=True)
class Sm80Tile:
    """`blocks` of 64 channels by `tokens`, with `depth` slices in a stage. See `gemm_sm80.cu`."""

    blocks: int
    tokens: int
    depth: int = 1

    def spec(self, shape: Shape, unpacking: Unpacking, device: DeviceInfo) -> KernelSpec:
        sizes = {"BLOCKS": self.blocks, "TOKENS": self.tokens, "DEPTH": self.depth}
        macros = _macros(shape, unpacking, WARPS=_SM80_WARPS, STAGES=_SM80_STAGES, **sizes)
        return KernelSpec(SOURCES / "gemm_sm80.cu", "packed_gemm_sm80", macros)

    def takes(self, unpacking: Unpacking, device: DeviceInfo) -> bool:
        return self.shared_bytes(unpacking) <= device.shared_bytes

    def shared_bytes(self, unpacking: Unpacking) -> int:
        return _SM80_STAGES * self.depth * _operand_bytes(_SM80_WARPS * self.blocks, self.tokens, unpacking)

    def prepare(
        self, shape: Shape, unpacking: Unpacking, layers: Sequence[Layer], device: DeviceInfo
    ) -> ProductLaunch:
        kernel = load_kernel(self.spec(shape, unpacking, device), layers[0].weights.device)
        channel_tiles = shape.runs(_SM80_WARPS * BAND * self.blocks // shape.sources)
        token_tiles = ceil_div(shape.tokens, self.tokens)
        grid, block = channel_tiles * token_tiles, 32 * _SM80_WARPS
        launch = Launch(kernel, _Sm80Params, grid, block, self.shared_bytes(unpacking), overlap=True)
        launch.params.channel_tiles, launch.params.token_tiles = channel_tiles, token_tiles
        return ProductLaunch(launch, shape, layers)


@dataclass(frozen=True)
class Sm90Tile:
    """`blocks` of 128 channels by `tokens`. See `gemm_sm90.cu`.

    split: blocks of threads that each take a part of K.
    sharers: blocks of threads that fetch the tokens together.
    depth: slices of 64 features in a stage. Few tokens need several, to hide the latency of each.
    """

    blocks: int
    tokens: int
    split: int = 1
    sharers: int = 1
    depth: int = 1

    @property
    def resident(self) -> int:
        """A small tile leaves half of the multiprocessor to the next kernel, to fetch its first weights."""
        return 2 if self.blocks * self.tokens <= 64 else 1

    def counts(self, shape: Shape) -> tuple[int, int]:
        """Clusters' worth of tiles, along the channels and along the tokens."""
        channel_tiles = shape.runs(_SM90_WARPS * BAND * self.blocks // shape.sources)
        return ceil_div(channel_tiles, self.sharers), ceil_div(shape.tokens, self.tokens)

    def steps(self, shape: Shape) -> int:
        slices = max(2, self.depth)
        return slices // self.depth * ceil_div(shape.features, slices * TILE_FEATURES * self.split)

    def takes(self, unpacking: Unpacking, device: DeviceInfo) -> bool:
        return self.depth * unpacking.tile_bytes <= _MAX_BOX_BYTES and self.stages(unpacking, device) >= 3

    def stages(self, unpacking: Unpacking, device: DeviceInfo) -> int:
        room = device.shared_bytes if self.resident == 1 else device.half_shared_bytes
        return min(_SM90_MAX_STAGES, (room - self._parts_bytes) // self._stage_bytes(unpacking))

    def spec(self, shape: Shape, unpacking: Unpacking, device: DeviceInfo) -> KernelSpec:
        sizes = {"BLOCKS": self.blocks, "TOKENS": self.tokens, "SPLIT": self.split, "SHARERS": self.sharers}
        macros = _macros(
            shape,
            unpacking,
            WARPS=_SM90_WARPS,
            STAGES=self.stages(unpacking, device),
            RESIDENT=self.resident,
            DEPTH=self.depth,
            **sizes,
        )
        operand = "f16" if shape.macros()["ELEMENT"] == "Half" else "bf16"
        multiply = wgmma_function("multiply", self.tokens, operand, a_in_registers=True)  # type: ignore[arg-type]
        return KernelSpec(SOURCES / "gemm_sm90.cu", "packed_gemm_sm90", macros, multiply)

    def prepare(
        self, shape: Shape, unpacking: Unpacking, layers: Sequence[Layer], device: DeviceInfo
    ) -> ProductLaunch:
        kernel = load_kernel(self.spec(shape, unpacking, device), layers[0].weights.device, shares=True)
        (channel_tiles, token_tiles), cluster = self.counts(shape), self.split * self.sharers
        clusters = channel_tiles * token_tiles
        if self.split == 1:
            clusters = min(clusters, device.multiprocessors // cluster)
        threads = 32 * _SM90_WARPS + (128 if self.blocks * self.tokens > 128 else 32)
        shared_bytes = self.stages(unpacking, device) * self._stage_bytes(unpacking) + self._parts_bytes
        launch = Launch(kernel, _Sm90Params, clusters * cluster, threads, shared_bytes, cluster, overlap=True)
        params = launch.params
        params.channel_tiles, params.token_tiles, params.steps = channel_tiles, token_tiles, self.steps(shape)
        for index, layer in enumerate(layers):
            assert layer.scales is not None
            _map_bands(launch, "weights", index, layer.weights, self.depth * unpacking.tile_bytes)
            _map_bands(launch, "scales", index, layer.scales, unpacking.scaling.record_bytes(self.depth))
        return _Sm90Launch(launch, shape, layers, self.tokens // self.sharers)

    def _stage_bytes(self, unpacking: Unpacking) -> int:
        """With its two barriers."""
        return _operand_bytes(_SM90_WARPS * self.blocks, self.tokens, unpacking, self.depth) + 16

    @property
    def _parts_bytes(self) -> int:
        """With a barrier for each warp, and room to align them."""
        warp_bytes = (self.split - 1) * self.blocks * self.tokens * BAND * 4 + 16
        return ceil_div(_SM90_WARPS, self.split) * warp_bytes


def _map_bands(launch: Launch, field: str, index: int, tensor: Tensor, box_bytes: int) -> None:
    band_bytes = tensor[0].nbytes
    shape, box = (band_bytes // 8, len(tensor)), (box_bytes // 8, _SM90_WARPS)
    TensorMap(launch, field, 8, shape, (band_bytes,), box, index=index).point_at(tensor.data_ptr())


class _Sm90Launch(ProductLaunch):
    def __init__(self, launch: Launch, shape: Shape, layers: Sequence[Layer], box_tokens: int) -> None:
        super().__init__(launch, shape, layers)
        extent, box = (shape.features, shape.tokens), (TILE_FEATURES, box_tokens)
        self._input = TensorMap(launch, "input", 2, extent, (2 * shape.features,), box, swizzle=128)

    def __call__(self, x: Tensor, addend: Tensor | None = None) -> list[Tensor]:
        self._input.point_at(x.data_ptr())
        return super().__call__(x, addend)


Tile = Sm80Tile | Sm90Tile
