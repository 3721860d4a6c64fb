"""Launches the two kernels that draw a token under top-k. They are meant to be recorded in a graph."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from qplug_kernels.runtime import KernelSpec, Launch, load_kernel
from qplug_kernels.runtime.overlapped import with_addresses
from qplug_kernels.runtime.params import floats, integers, pointers, structure

_GROUPS, _BLOCK_GROUPS, _MAXIMA_THREADS, _TOKEN_BITS = 1024, 8, 512, 23
# With more, the groups' maxima rule out too few tokens for one thread block to be quick.
MAX_TOP_K = _GROUPS // 2
MAX_VOCABULARY = 1 << _TOKEN_BITS

_Params = structure(
    "Params",
    pointers("scores noise maxima list chosen best"),
    integers("vocabulary stride top_k"),
    floats("top_p min_p"),
)
_MACROS = {
    "GROUPS": _GROUPS,
    "BLOCK_GROUPS": _BLOCK_GROUPS,
    "MAXIMA_THREADS": _MAXIMA_THREADS,
    "TOKEN_BITS": _TOKEN_BITS,
}
MAXIMA_SPEC, DRAW_SPEC = (
    KernelSpec(Path(__file__).with_name("top_k.cu"), entry, tuple(_MACROS.items()))
    for entry in ("group_maxima", "draw")
)


@dataclass(frozen=True)
class TopKSampler:
    """The filters, in the order in which they apply. A `top_p` of 1 and a `min_p` of 0 keep every token."""

    top_k: int
    top_p: float
    min_p: float

    def __call__(self, scores: Tensor, noise: Tensor, best: Tensor) -> Tensor:
        """Give int64 [rows, 1]: the kept token whose weight over its noise is largest, which goes to `best`.

        All are float32. `scores` and `noise` are [rows, vocabulary], and only the rows of `scores` may lie
        apart. `best` [rows, 1] gets zero for a row whose largest score is not finite.
        """
        rows, vocabulary = scores.shape
        chosen = scores.new_empty(rows, 1, dtype=torch.int64)
        fields = {
            "scores": scores,
            "noise": noise,
            "maxima": scores.new_empty(rows, _GROUPS, dtype=torch.int32),
            "list": chosen.new_empty(rows, vocabulary),
            "chosen": chosen,
            "best": best,
            "vocabulary": vocabulary,
            "stride": scores.stride(0),
            **vars(self),
        }
        for spec, blocks, threads in (
            (MAXIMA_SPEC, _GROUPS // _BLOCK_GROUPS, _MAXIMA_THREADS),
            (DRAW_SPEC, 1, _GROUPS),
        ):
            launch = Launch(load_kernel(spec, scores.device), _Params, (rows, blocks, 1), threads)
            launch.params.__init__(**with_addresses(fields))
            launch()
        return chosen
