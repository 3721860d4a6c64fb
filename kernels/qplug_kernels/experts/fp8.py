"""FP8 experts. Their products run in 16 bits, on inputs that were rounded to FP8 as a lone layer's are."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from qplug_kernels.experts.terms import Matrix, Storage
from qplug_kernels.runtime import ELEMENT_TYPES, KernelSpec
from qplug_kernels.runtime.overlapped import launch_overlapped
from qplug_kernels.runtime.params import integers, pointers, structure
from qplug_kernels.weight_only.layout import BAND

_SOURCE = Path(__file__).with_name("cuda") / "round_to_fp8.cu"
_THREADS = 256
_Params = structure("RoundToFp8Params", pointers("input output"), integers("features"))


def fp8_matrix(
    reference: Callable[[Tensor], Tensor],
    values: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    shape: tuple[int, int],
) -> Matrix | None:
    """Take padded E4M3 bits [Np, Kp], with FP32 scales [Np] or, for each 128 features, [Np, groups].

    The result is `None` unless 16 divides both sizes in `shape`, and a band's rows share any group's scale.
    """
    if any(size % BAND for size in shape):
        return None
    if scales.ndim == 1:
        return Matrix(
            Storage("Fp8Band<false>", *shape, values.shape[1]), reference, values, None, scales, bias
        )
    by_band = scales.unflatten(0, (-1, BAND))
    if not (by_band == by_band[:, :1]).all():
        return None
    return Matrix(
        Storage("Fp8Band<true>", *shape, values.shape[1]),
        reference,
        values,
        by_band[:, 0].contiguous(),
        bias=bias,
    )


def round_spec(storage: Storage, dtype: torch.dtype) -> KernelSpec:
    return KernelSpec.of(_SOURCE, "round_to_fp8", ELEMENT=ELEMENT_TYPES[dtype], BY_ROW=storage.has_row_scales)


def rounded_for(storage: Storage, x: Tensor) -> Tensor:
    """The contiguous [rows, K] as the experts' kernels must get it, which for all but FP8 is as it is."""
    if not storage.is_fp8:
        return x
    output = torch.empty_like(x)
    launch_overlapped(
        round_spec(storage, x.dtype),
        x.device,
        _Params,
        len(x),
        _THREADS,
        input=x,
        output=output,
        features=x.shape[1],
    )
    return output
