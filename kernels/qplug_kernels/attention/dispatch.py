"""Says which calls of `scaled_dot_product_attention` can run in 8 bits, and on what."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qplug_kernels.attention import launch, reference
from qplug_kernels.int8.dispatch import choose_kernel

HEAD_WIDTHS = (64, 128)
# With fewer, the products are too small a part of a call to earn back the rounding.
MIN_TOKENS = 1024


class Call(NamedTuple):
    """The arguments of `scaled_dot_product_attention`, by its names and in its order."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def implementation(requested: str, device: torch.device) -> Literal["sm90", "reference"] | None:
    """Settle a layer's option `kernel`. The reference is slower than floats, so no GPU gets it unasked."""
    if requested == "reference" or device.type == "cpu":
        return "reference"
    return "sm90" if choose_kernel(requested, device) == "sm90" else None


def obstacle(call: Call, kernel: str | None) -> str | None:
    """Say in a few words why a call must keep torch's attention, or return `None`."""
    query, key, value = tensors = call[:3]
    if kernel is None:
        return "no sm90 kernel"
    if call.attn_mask is not None or call.is_causal:
        return "causal" if call.is_causal else "masked"
    if call.dropout_p or (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
        return "training"
    if not _are_matched(call):
        return "unusual shapes"
    if query.shape[3] not in HEAD_WIDTHS:
        return f"heads of {query.shape[3]}"
    if min(query.shape[2], key.shape[2]) < MIN_TOKENS:
        return "short"
    if kernel == "sm90" and value.dtype not in (torch.float16, torch.bfloat16):
        return str(value.dtype).removeprefix("torch.")
    return None


def _are_matched(call: Call) -> bool:
    """Torch also broadcasts, and it has the clearer errors for what does not fit at all."""
    query, key, value = tensors = call[:3]
    if any(each.is_nested or each.ndim != 4 or each.numel() == 0 for each in tensors):
        return False
    heads_fit = query.shape[1] % key.shape[1] == 0 if call.enable_gqa else query.shape[1] == key.shape[1]
    is_alike = all((each.dtype, each.device) == (query.dtype, query.device) for each in tensors)
    return heads_fit and is_alike and key.shape == value.shape and query.shape[::3] == key.shape[::3]


# As an operator it is one step to traced fusion and to `torch.compile`, neither of which can see a launch.
@torch.library.custom_op("qplug::int8_attention", mutates_args=())
def int8_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, kernel: str) -> Tensor:
    """Run a call that has no `obstacle`, and give [B, H, L, D] in the queries' dtype."""
    return (launch if kernel == "sm90" else reference).attend(query, key, value, scale)  # type: ignore[no-any-return]


@int8_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, scale: float, kernel: str) -> Tensor:
    return reference.empty_output(query)
