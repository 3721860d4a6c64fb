"""The sampling kernels compile anywhere, and on a GPU draw what transformers' filters let through."""

import math

import pytest
import torch
from compiling import assert_compiles_cleanly
from tied_scores import tied_logits, warpers

from qplug_kernels.sampling.top_k import DRAW_SPEC, MAX_TOP_K, MAXIMA_SPEC, TopKSampler


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_they_compile(architecture):
    for spec in (MAXIMA_SPEC, DRAW_SPEC):
        assert_compiles_cleanly(spec, architecture)


def assert_draws_alike(scores, top_k, top_p, min_p):
    """Noise that favours the least likely of the kept tokens, and the dropped ones more, probes the edge."""
    expected = warpers(top_k, top_p, min_p)(None, scores).softmax(-1)
    sampler, best = (
        TopKSampler(top_k, 1 if top_p is None else top_p, min_p or 0),
        scores.new_zeros(len(scores), 1),
    )
    plain = scores.new_empty(scores.shape).exponential_()
    for noise in (plain, (1 + plain) * expected.square().clamp(min=1e-30)):
        chosen = sampler(scores, noise, best)
        assert torch.equal(chosen[:, 0], (expected / noise).argmax(-1)), (top_p, min_p)
        assert (best > 0).all()


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [300, 5003, 248_320])
@pytest.mark.parametrize("top_k", [1, 2, 20, MAX_TOP_K])
def test_the_tokens_are_those_of_transformers(top_k, vocabulary):
    scores = tied_logits(vocabulary + 5, "cuda")[:, :vocabulary]
    # Over so many ties, transformers' own sum in FP32 misses the edge by a few tokens.
    scores = scores[[0, 1, 6, 7, 8]] if vocabulary > 10**4 else scores
    for top_p in (None, 0.0, 0.3137, 0.8123, 0.9713):
        for min_p in (None, 0.1, 1.0):
            assert_draws_alike(scores, top_k, top_p, min_p)


@pytest.mark.gpu
def test_top_k_keeps_any_number_of_ties():
    assert_draws_alike(tied_logits(248_320, "cuda"), 20, None, None)


@pytest.mark.gpu
@pytest.mark.parametrize(("ties", "top_p"), [(4, 0.5), (4, 0.75), (5, 0.8), (10, 0.9), (10, 0.7), (20, 0.95)])
def test_ties_that_fill_top_p_exactly(ties, top_p):
    scores = torch.full((1, 2048), -math.inf).index_fill_(1, 11 * torch.arange(ties), 3.0).cuda()
    # The earlier of two that tie is dropped first, and this noise favours it.
    noise = 1 + torch.arange(2048.0, device="cuda")[None]
    for top_k in (1, 3, 50):
        chosen = TopKSampler(top_k, top_p, 0)(scores, noise, scores.new_zeros(1, 1))
        assert chosen.item() == 11 * (ties - round(ties * top_p))
