"""A product that lets the residual take in what is pending, against the norm's own kernel before it."""

import pytest
import torch
from random_packed import INT4, OTHERS, cuda_runner, random_weight
from torch import nn

from qplug_kernels.decoder.rows import rms_norm
from qplug_kernels.decoder.terms import Pending, RmsNorm
from qplug_kernels.weight_only.float_product import FloatProduct

pytestmark = pytest.mark.gpu

FORMATS = {"float": None, "int4": INT4[0], "nvfp4": OTHERS["NVFP4"]}


def products(format, x, norm, gate):
    """The same two layers with the norm, and without it."""
    features = x.shape[-1]
    if format is None:
        layers = [nn.Linear(features, 328).to(x).requires_grad_(False) for _ in range(2)]
        both = [FloatProduct.of(layers, x, each, gate) for each in (norm, None)]
        assert both[1].takes(x)
        return both
    first, second = (cuda_runner(random_weight(328, features, format), None, "sm80") for _ in range(2))
    module = nn.RMSNorm(features, norm.epsilon)
    module.weight = nn.Parameter(norm.weight, requires_grad=False)
    steps = {"others": [second], "glu": gate}
    return first.fuse(x.dtype, norm=module, norm_offset=norm.offset, **steps), first.fuse(x.dtype, **steps)


def assert_close_to(actual, expected):
    rounding = 2 * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual, expected, rtol=rounding, atol=rounding * float(expected.float().std()))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("features", "dtype", "gate"), [(576, torch.float16, None), (5376, torch.bfloat16, "gelu_tanh")]
)
def test_what_is_pending_joins_one_token(name, features, dtype, gate):
    x, first, second = torch.randn(3, 1, 1, features, device="cuda").to(dtype)
    norm, after, *norms = (RmsNorm(0.2 * torch.randn_like(x[0, 0]), 1e-6, 1) for _ in range(4))
    gain = x.new_tensor([0.7])
    with_norm, without_norm = products(FORMATS[name], x, norm, gate)
    of_two = Pending((first, second), after, 1, gain, tuple(norms))
    for pending in (Pending((first,), addend_gain=0.3), Pending((second,), after, gain=gain), of_two):
        joined = with_norm.after_joining(x, pending)
        if pending is of_two and features > 4096:
            assert joined is None
            continue
        total, normalized = rms_norm(x, norm, pending)
        expected = without_norm(normalized)
        assert_close_to(joined[0], total)
        assert_close_to(torch.cat(joined[1]), expected if gate else torch.cat(expected))
    pair = x.repeat(2, 1, 1)
    assert with_norm.after_joining(pair, Pending((pair,))) is None
