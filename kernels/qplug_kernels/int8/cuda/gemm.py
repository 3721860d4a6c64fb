"""Prepared launches of the two GEMM kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from qplug_kernels.int8.cuda.params import Window, sm80_params, sm90_params
from qplug_kernels.int8.cuda.problem import Problem
from qplug_kernels.int8.cuda.tiles import Sm80Tile, Sm90Tile, Tile
from qplug_kernels.int8.geometry import ConvGeometry
from qplug_kernels.int8.weights import Int8Weights
from qplug_kernels.runtime import Launch, TensorMap, load_kernel
from qplug_kernels.runtime.params import address_of, ceil_div

# The tiles that run at once then span about as many bytes of activations as of weights.
_BAND_TOKENS = 2048


class Gemm:
    """Set `outputs[i].data`, and the input through `read_codes` or `fields.rows`; then call `launch`."""

    launch: Launch

    def _describe(self, problem: Problem, layers: Sequence[Int8Weights], tile: Tile, band: int) -> None:
        self.fields = fields = self.launch.params.problem
        fields.tokens, fields.pixels = problem.tokens, problem.pixels or 1
        fields.taps, fields.tap_features = problem.taps, problem.tap_features
        fields.channel_tiles, fields.token_tiles = tile.counts(problem)
        fields.band = band
        self.outputs = list(fields.outputs)
        widths = problem.widths * (2 if problem.gate else 1)
        for output, weights, channels in zip(self.outputs, layers, widths, strict=True):
            output.channels = channels
            output.scale, output.bias = weights.scale.data_ptr(), address_of(weights.bias)

    def skip_rows(self, layer: int, weights: Int8Weights, rows: int) -> None:
        """Have a gate's values (layer 0) or its gates (layer 1) begin further down their weights."""
        output = self.outputs[layer]
        output.first_row, output.scale = rows, weights.scale[rows:].data_ptr()
        output.bias = None if weights.bias is None else weights.bias[rows:].data_ptr()

    def slide_over(self, geometry: ConvGeometry, images: int, height: int, width: int) -> None:
        """Make this a convolution over codes of [images, height, width, padded channels]."""
        _, output_width = geometry.output_size(height, width)
        steps = (*geometry.stride, *geometry.padding_before, *geometry.dilation)
        self.fields.window = Window(height, width, output_width, geometry.kernel_size[1], *steps)

    def read_codes(self, codes: int, scales: int) -> None:
        """Take the input from these addresses of INT8 codes and FP32 scales."""
        raise NotImplementedError


class _Sm90Gemm(Gemm):
    def __init__(
        self, problem: Problem, layers: Sequence[Int8Weights], tile: Sm90Tile, device: torch.device
    ) -> None:
        kernel = load_kernel(tile.spec(problem), device)
        channel_tiles, token_tiles = tile.counts(problem)
        clusters = tile.clusters(problem, kernel.device.multiprocessors)
        steps = tile.depth(problem) * ceil_div(channel_tiles * token_tiles, clusters)
        # Unused stages would only keep the next kernel off the multiprocessor. A team holds up to two.
        stages = min(tile.most_stages(problem, kernel.device.shared_bytes), max(steps, 2))
        self.launch = Launch(
            kernel,
            sm90_params(len(layers)),
            grid=clusters * tile.cluster_size,
            block=tile.threads,
            shared_bytes=stages * tile.stage_bytes(problem) + tile.fixed_bytes(problem),
            cluster=tile.cluster_size,
            overlap=True,
        )
        self.launch.params.stages = stages
        band = token_tiles if tile.own_codes else _BAND_TOKENS // (tile.tokens * tile.cluster[1])
        self._describe(problem, layers, tile, band)

        piece_rows = tile.rows // (2 if problem.gate else tile.cluster[1])
        for index, weights in enumerate(layers):
            self._map_weights(weights, piece_rows, index)
        self._box = (128, tile.tokens // tile.cluster[0])
        row_bytes = problem.tap_features
        self._codes = TensorMap(
            self.launch, "codes", 1, (row_bytes, problem.tokens), (row_bytes,), self._box, 128
        )

    def _map_weights(self, weights: Int8Weights, rows: int, index: int) -> None:
        count, row_bytes = weights.values.shape
        span = 64 if weights.sparse else 128
        values = TensorMap(
            self.launch, "weights", 1, (row_bytes, count), (row_bytes,), (span, rows), span, index=index
        )
        values.point_at(weights.values.data_ptr())
        if weights.positions is not None:
            blocks, count, _ = weights.positions.shape
            positions = TensorMap(
                self.launch, "positions", 8, (count, blocks), (8 * count,), (rows, 2), index=index
            )
            positions.point_at(weights.positions.data_ptr())

    def slide_over(self, geometry: ConvGeometry, images: int, height: int, width: int) -> None:
        super().slide_over(geometry, images, height, width)
        channels = self.fields.tap_features
        self._codes = TensorMap(
            self.launch,
            "codes",
            element_bytes=1,
            shape=(channels, width, height, images),
            strides=(channels, channels * width, channels * width * height),
            box=self._box,
            swizzle=128,
            steps=(1, geometry.stride[1], geometry.stride[0], 1),
            corners=window_corners(geometry),
        )

    def read_codes(self, codes: int, scales: int) -> None:
        self._codes.point_at(codes)
        self.fields.token_scales = scales


class _Sm80Gemm(Gemm):
    def __init__(
        self, problem: Problem, layers: Sequence[Int8Weights], tile: Sm80Tile, device: torch.device
    ) -> None:
        channel_tiles, token_tiles = tile.counts(problem)
        self.launch = Launch(
            load_kernel(tile.spec(problem), device),
            sm80_params(len(layers)),
            grid=channel_tiles * token_tiles,
            block=tile.threads,
            shared_bytes=tile.shared_bytes(problem),
            overlap=True,
        )
        self._describe(problem, layers, tile, _BAND_TOKENS // tile.tokens)
        params = self.launch.params
        for index, weights in enumerate(layers):
            params.weights[index] = weights.values.data_ptr()
            if weights.positions is not None:
                params.positions[index] = weights.positions.data_ptr()
                params.positions_strides[index] = weights.positions.shape[1]

    def read_codes(self, codes: int, scales: int) -> None:
        self.launch.params.codes = codes
        self.fields.token_scales = scales


def prepare_gemm(problem: Problem, layers: Sequence[Int8Weights], tile: Tile) -> Gemm:
    device = layers[0].values.device
    if isinstance(tile, Sm90Tile):
        return _Sm90Gemm(problem, layers, tile, device)
    return _Sm80Gemm(problem, layers, tile, device)


def window_corners(geometry: ConvGeometry) -> tuple[list[int], list[int]]:
    """As (x, y): where the first window starts, and the last start's distance from the far edge."""
    first = [-geometry.padding_before[axis] for axis in (1, 0)]
    last = [geometry.padding_after[axis] - (geometry.span(axis) - 1) for axis in (1, 0)]
    return first, last


def tma_can_slide(geometry: ConvGeometry) -> bool:
    """Whether a window is within what a tensor map can describe."""
    first, last = window_corners(geometry)
    spans = (geometry.span(0), geometry.span(1))
    return max(geometry.stride) <= 8 and max(spans) <= 256 and all(-128 <= at <= 127 for at in first + last)
