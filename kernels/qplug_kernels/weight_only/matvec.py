"""Sizes and prepares the launches of `matvec.cuh`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qplug_kernels.decoder.rows import PendingField, PendingKind
from qplug_kernels.decoder.terms import RmsNorm
from qplug_kernels.runtime import DeviceInfo, KernelSpec, Launch, load_kernel
from qplug_kernels.runtime.params import ceil_div, floats, integers, next_power_of_two, pointers, structure
from qplug_kernels.weight_only.layout import BAND
from qplug_kernels.weight_only.product import Layer, ProductField, ProductLaunch, Shape

MAX_TOKENS = 8
_WARPS = 16
THREADS = 32 * _WARPS
# More bands would crowd out the rings with their sums, so a taller layer gets more blocks.
_MAX_RUNS = 64
_MIN_STAGES, _MAX_STAGES = 2, 4
# Narrow codes get more stages, so that a warp has about this much on its way.
_RING_BYTES = 4300
_STATIC_BYTES = 256

_FIELDS = (
    [("product", ProductField)],
    pointers("norm_weight input_scale"),
    floats("norm_epsilon norm_offset"),
    integers("runs input_bytes"),
)
_Params = structure("MatvecParams", *_FIELDS)
_JoiningParams = structure("JoiningMatvecParams", *_FIELDS, [("pending", PendingField)])


@dataclass(frozen=True)
class Format:
    """A kernel that includes `matvec.cuh`, with the sizes of its format's step and of an input's value."""

    source: Path
    entry: str
    step_features: int
    step_bytes: int
    macros: tuple[tuple[str, str | int], ...] = ()
    value_bytes: int = 2


@dataclass(frozen=True)
class Matvec:
    format: Format
    shape: Shape
    blocks: int
    stages: int
    warps: int = _WARPS

    @classmethod
    def fitting(cls, format: Format, shape: Shape, device: DeviceInfo, shared_bytes: int) -> Matvec | None:
        """The one with the deepest rings within `shared_bytes`, or `None` if the input leaves no room."""
        runs, multiprocessors = shape.runs(BAND), device.multiprocessors
        # Even an idle block holds its place, so that the next kernel's blocks are spread evenly too.
        blocks = multiprocessors * ceil_div(runs, _MAX_RUNS * multiprocessors)
        bare = cls(format, shape, blocks, stages=0)
        stages = (shared_bytes - _STATIC_BYTES - bare.shared_bytes) // (_WARPS * format.step_bytes)
        if shape.tokens > MAX_TOKENS or stages < _MIN_STAGES:
            return None
        needed = ceil_div(bare.bands * bare.steps, _WARPS)
        useful = max(_MAX_STAGES, _RING_BYTES // format.step_bytes)
        return cls(format, shape, blocks, min(stages, needed, useful))

    @property
    def bands(self) -> int:
        return ceil_div(self.shape.runs(BAND), self.blocks) * self.shape.sources

    @property
    def steps(self) -> int:
        return ceil_div(self.shape.features, self.format.step_features)

    @property
    def input_bytes(self) -> int:
        return self.format.value_bytes * self.steps * self.format.step_features + 16

    @property
    def shared_bytes(self) -> int:
        for_each_token = self.input_bytes + (self.bands + self.warps) * BAND * 4
        rings = self.warps * self.stages * self.format.step_bytes
        return rings + next_power_of_two(self.shape.tokens) * for_each_token

    def spec(self, with_norm: bool, pending: PendingKind | None = None) -> KernelSpec:
        own = {"WARPS": self.warps, "STAGES": self.stages, "TOKENS": next_power_of_two(self.shape.tokens)}
        macros = self.shape.macros() | own | {"NORMALIZES": with_norm}
        if pending is not None:
            macros |= pending.macros(self.shape.features, 32 * self.warps)
        return KernelSpec(self.format.source, self.format.entry, (*self.format.macros, *macros.items()))

    def prepare(
        self, layers: Sequence[Layer], norm: RmsNorm | None = None, pending: PendingKind | None = None
    ) -> ProductLaunch:
        """With `pending`, which needs a norm and one token, each call must first set `params.pending`."""
        kernel = load_kernel(self.spec(norm is not None, pending), layers[0].weights.device, shares=True)
        params = _Params if pending is None else _JoiningParams
        launch = Launch(kernel, params, self.blocks, 32 * self.warps, self.shared_bytes, overlap=True)
        launch.params.runs, launch.params.input_bytes = self.shape.runs(BAND), self.input_bytes
        if norm is not None:
            launch.params.norm_weight, launch.params.norm_epsilon = norm.weight.data_ptr(), norm.epsilon
            launch.params.norm_offset = norm.offset
        return ProductLaunch(launch, self.shape, layers)
