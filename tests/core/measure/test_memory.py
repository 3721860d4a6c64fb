import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import qplug
from qplug.measure.fingerprint import fingerprint
from qplug.measure.memory import bits_per_weight, call_peak_bytes, held_bytes, stored_bytes


def holding(**attributes):
    module = nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def closure_over(tensor):
    return lambda x: x @ tensor


def test_shared_storage_counts_once_and_whole():
    big = torch.zeros(100)
    array = np.zeros(50, np.float32)
    assert held_bytes(holding(a=nn.Parameter(big), b=big[:10], c=big.view(10, 10).T)) == 400
    assert held_bytes(holding(sliver=big[:1])) == 400
    assert held_bytes(holding(a=torch.from_numpy(array), b=torch.from_numpy(array[10:]), c=array)) == 200


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"deep": [(torch.zeros(10),)]}, 40),
        ([nn.Linear(3, 2)], 32),
        (closure_over(torch.zeros(10)), 40),
        (TwoTensor(torch.zeros(10), torch.zeros(10)), 80),
        (torch.eye(4).to_sparse(), 2 * 4 * 8 + 4 * 4),
        (torch.zeros(10, device="meta"), 0),
    ],
    ids=["containers", "hidden module", "closure", "subclass", "sparse", "meta"],
)
def test_what_torch_does_not_list_is_found(value, expected):
    assert held_bytes(holding(value=value)) == expected


def test_the_side_state_of_bitsandbytes_is_found():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    layer = bitsandbytes.nn.Linear4bit(64, 64, bias=False, compress_statistics=False, quant_type="nf4").to(
        "cpu"
    )
    codes, scales, table = 64 * 64 // 2, 64 * 4, 16 * 4
    assert held_bytes(layer) == codes + scales + table


def test_declared_run_time_copies_count_as_held_but_not_as_stored():
    layer = holding(cache=torch.zeros(250), qplug_extra_bytes=1000, bias=nn.Parameter(torch.zeros(4)))
    layer.register_buffer("codes", torch.zeros(16, dtype=torch.int8))
    assert (held_bytes(nn.Sequential(layer, layer)), stored_bytes(layer)) == (1032, 32)
    assert bits_per_weight([layer], weights=32) == 4


def test_peak_on_the_cpu_is_what_is_alive_at_once():
    x = torch.zeros(1000)
    assert call_peak_bytes(lambda: x.exp().exp().exp().exp(), torch.device("cpu")) == 8000


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fingerprint_sees_one_changed_or_two_swapped_values(dtype):
    model, x = nn.Linear(100, 77, dtype=dtype).requires_grad_(False), torch.randn(5, 3)[:, 1]
    before = fingerprint(qplug.Workload(model, (x,), {"step": 1}))
    assert fingerprint(qplug.Workload(model, (x.clone(),), {"step": 1})) == before
    model.weight[[0, 50]] = model.weight[[50, 0]]
    x[-1] += 1
    after = fingerprint(qplug.Workload(model, (x,), {"step": 2}))
    changed = [name for name in before if before[name] != after[name]]
    assert changed == ["the weight weight", "the input 0", "the input step"]
