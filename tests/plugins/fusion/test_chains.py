"""Small operations that are held back give what torch does. On a CPU the kernel is its reference."""

import pytest
import torch
from compiling import assert_compiles_cleanly
from torch.nn import functional

from qplug_fusion.traced.chains import pending
from qplug_fusion.traced.chains.deferring import Deferring
from qplug_kernels.chains import reference
from qplug_kernels.chains.source import chain_spec


def norm(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype) * x[0]


def router(x):
    scores = x[:, :256].float().sigmoid() + x[0, -256:] / 100
    groups = scores.view(-1, 8, 32).topk(2)[0].sum(-1)
    mask = torch.zeros_like(groups).scatter_(1, groups.topk(3)[1], 1)
    mask = mask[..., None].expand(-1, 8, 32).reshape(-1, 256)
    picks = scores.masked_fill(~mask.bool(), -torch.inf).topk(6)[1]
    weights = scores.gather(1, picks)
    weights /= weights.sum(-1, keepdim=True)
    return picks, weights


def rotary(x):
    heads = x.view(len(x), 1, 8, 256).transpose(1, 2)
    even, odd, angles = heads[..., 192::2], heads[..., 193::2], x[:, None, None, :32]
    turned = torch.cat([even * angles - odd, odd * angles + even], -1)
    return torch.cat([heads[..., :192], turned], -1), torch.stack([-odd, even], -1)


def change_in_place(x):
    y = x * 2
    before = y + 1
    y.mul_(3)[:, :5].zero_()
    return before, y, y.view(torch.int16).bitwise_and(1)


# With the number of chains that each takes for one row.
CASES = {
    "norm": (norm, 1),
    "norm of heads": (lambda x: norm(x.view(len(x), -1, 64)).transpose(1, 2).contiguous(), 1),
    "router": (router, 1),
    "rotary": (rotary, 1),
    "softmax": (lambda x: (x[:, :1500].view(-1, 5, 300).float() * 3).softmax(-1).to(x.dtype), 1),
    "functions": (lambda x: [f(x) for f in (functional.softplus, functional.silu, torch.exp, torch.tanh)], 1),
    "across rows": (lambda x: x.float().sum(-1) * x.float().mean(-1, keepdim=True), 1),
    "in place": (change_in_place, 1),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.empty(0, device=request.param).device


def deferred(monkeypatch, function, x):
    """The function's results, and the chains that computed them."""
    chains, run = [], pending.run_chain if x.is_cuda else reference.run_chain
    monkeypatch.setattr(pending, "run_chain", lambda *args: chains.append(args[0]) or run(*args))
    with torch.no_grad(), Deferring(x.device).active():
        results = function(x)
    return results, chains


@pytest.mark.parametrize("rows", [1, 6])
@pytest.mark.parametrize("case", CASES)
def test_a_chain_gives_what_torch_does(monkeypatch, device, case, rows):
    function, count = CASES[case]
    x = torch.randn(rows, 2048, device=device, dtype=torch.bfloat16)
    results, chains = deferred(monkeypatch, function, x)
    torch.testing.assert_close(results, function(x), rtol=0.016, atol=1e-4)
    assert len(chains) == count or rows > 1


def test_a_block_reads_only_what_it_has_staged(monkeypatch):
    x = torch.randn(6, 2048)
    assert [each.blocks for each in deferred(monkeypatch, norm, x)[1]] == [6]
    assert [each.blocks for each in deferred(monkeypatch, CASES["across rows"][0], x)[1]] == [1]


def test_whoever_asks_for_an_address_finds_the_values_there(monkeypatch):
    def function(x):
        y = x + 1
        y.data_ptr()
        return y * 2

    assert len(deferred(monkeypatch, function, torch.randn(8))[1]) == 2


@pytest.mark.extended
@pytest.mark.parametrize("case", ["norm", "router", "rotary", "softmax", "functions"])
def test_the_kernels_compile(monkeypatch, case):
    for chain in deferred(monkeypatch, CASES[case][0], torch.randn(2, 2048, dtype=torch.bfloat16))[1]:
        assert_compiles_cleanly(chain_spec(chain), "sm_90a")
