import dataclasses

import pytest
import torch
from random_int4 import random_weight

from qplug_kernels.int4.weight import Int4Weight, group_of


@pytest.mark.parametrize(
    ("outputs", "features", "group"), [(1, 1, 32), (17, 100, 32), (40, 192, 64), (32, 256, 128)]
)
def test_packing_keeps_every_code_and_scale(outputs, features, group):
    codes = torch.randint(-8, 8, (outputs, features), dtype=torch.int8)
    scales = torch.randn(outputs, -(-features // group)).half()
    weight = Int4Weight.pack(codes, scales, group)
    weight.check()
    assert weight.group == group
    assert all(map(torch.equal, weight.unpack(), (codes, scales)))
    assert torch.equal(weight.dequantize(), codes * scales[:, torch.arange(features) // group].float())


def test_a_code_lies_where_the_format_says():
    g, t, w, e, u = 5, 2, 3, 1, 0
    codes = torch.zeros(32, 128, dtype=torch.int8)
    codes[16 + 2 * g + 1, 64 + 16 * w + 8 * u + 2 * t + e] = -3
    expected = torch.full((2, 2, 512), 0x88, dtype=torch.uint8)
    expected[1, 1, 16 * (4 * g + t) + 4 * w + 2 * e + u] = 0x58
    assert torch.equal(Int4Weight.pack(codes, torch.ones(32, 1).half(), 128).codes, expected)


def test_the_group_is_the_largest_that_divides():
    assert [group_of(features, 128) for features in (4096, 576, 96, 100)] == [128, 64, 32, 32]
    assert group_of(4096, 64) == 64


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: {"codes": weight.codes[:, :-1]},
        lambda weight: {"scales": weight.scales.float()},
        lambda weight: {"scales": weight.scales[:, :1]},
        lambda weight: {"scales": weight.scales / 0},
    ],
)
def test_tensors_that_do_not_fit_are_refused(change):
    weight = random_weight(20, 192, device="cpu")
    with pytest.raises(ValueError, match=r"codes|scales"):
        dataclasses.replace(weight, **change(weight)).check()
