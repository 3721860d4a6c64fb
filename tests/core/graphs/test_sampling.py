"""The chooser keeps the tokens that transformers keeps, and draws the same ones from the same seed."""

import functools
import math
from types import SimpleNamespace

import pytest
import torch
import transformers
from language_models import decode_with_references, language_model, prompts
from tied_scores import tied_logits, warpers

import qplug
from qplug.graphs.chooser import Chooser, Processors, Settings, chooser_for
from qplug.graphs.generation import DECODE_LOOP
from qplug.graphs.sampling import CHUNK, sampling_weights
from qplug_kernels.sampling.top_k import MAX_TOP_K, TopKSampler

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CHAT = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}


@pytest.fixture
def stable_sort(request, monkeypatch):
    """A GPU's sort keeps ties in their order by itself, and a CPU's must be asked to."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch, "sort", functools.partial(torch.sort, stable=True))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("top_k", [None, 1, 2, 20, 300, 10**6])
def test_the_filters_give_transformers_distribution(top_k, device, stable_sort):
    scores = tied_logits(12 * CHUNK, device)
    for top_p in (None, 0.0, 0.3137, 0.8123, 0.9713):
        for min_p in (None, 0.1, 1.0):
            expected = warpers(top_k, top_p, min_p)(None, scores).softmax(-1)
            weights = sampling_weights(scores, top_k, top_p, min_p)
            assert torch.equal(weights > 0, expected > 0), (top_p, min_p)
            torch.testing.assert_close(weights / weights.sum(-1, keepdim=True), expected)


@pytest.mark.parametrize(("ties", "top_p"), [(4, 0.5), (4, 0.75), (5, 0.8), (10, 0.9), (10, 0.7), (20, 0.95)])
def test_ties_that_fill_top_p_exactly(ties, top_p, stable_sort):
    scores = torch.full((1, 2 * CHUNK), -math.inf).index_fill_(1, 11 * torch.arange(ties), 3.0)
    for top_k in (1, 3, 50):
        expected = warpers(top_k, top_p)(None, scores).isfinite()
        assert torch.equal(sampling_weights(scores, top_k, top_p, None) > 0, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.parametrize("penalty", [0.8, 1.05])
def test_a_seed_gives_transformers_tokens_in_each_call(is_sampled, penalty, device, stable_sort):
    logits, decoder = tied_logits(5003, device).bfloat16(), SimpleNamespace()
    ends = torch.tensor([7, 1, 9999], device=device)
    listed = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.MinLengthLogitsProcessor(6, ends),
            transformers.MinNewTokensLengthLogitsProcessor(4, 5, ends[:1]),
            *([transformers.TemperatureLogitsWarper(0.7), *warpers(20, 0.8123, 0.01)] if is_sampled else []),
        ]
    )
    choosers = set()
    for seed in range(2):
        ours = theirs = torch.randint(5003, (len(logits), 4), device=device)
        processors = Processors(listed, ours, is_sampled, wants_scores=False, sorts_stably=True)
        assert not processors.eager
        torch.manual_seed(seed)
        choosers.add(chooser := chooser_for(decoder, processors.settings, logits))
        chooser.start(processors.penalized, processors.min_lengths)
        for _ in range(12):
            ours = torch.cat([ours, chooser(logits, ours)], 1)
        torch.manual_seed(seed)
        for _ in range(12):
            scores = listed(theirs, logits.float())
            chosen = scores.softmax(-1).multinomial(1) if is_sampled else scores.argmax(-1, keepdim=True)
            theirs = torch.cat([theirs, chosen], 1)
        assert torch.equal(ours, theirs)
    assert len(choosers) == 1


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("filters", [{}, {"top_k": 5}, {"top_k": 5, "top_p": 0.8}, {"top_p": 0.8}], ids=str)
@pytest.mark.parametrize("device", DEVICES)
def test_void_scores_are_noticed(value, filters, device):
    logits, tokens = torch.randn(2, 300, device=device), torch.zeros(2, 1, dtype=torch.long, device=device)
    logits[1, slice(None) if value < 0 else 200] = value
    chooser = Chooser(Settings(is_sampled=True, **filters), logits)
    assert 0 <= chooser(logits, tokens).min() <= chooser(logits, tokens).max() < 300
    assert (chooser.best[:, 0] > 0).tolist() == [True, False]


def test_a_plugin_is_asked_for_a_sampler_and_gets_the_processed_scores(monkeypatch):
    def draw(sampler, scores, noise, best):
        assert (sampler, noise.shape) == (TopKSampler(5, 1.0, 0.1), (2, 300))
        return scores

    monkeypatch.setattr("qplug_kernels.runtime.gpu_obstacle", lambda device: None)
    monkeypatch.setattr(TopKSampler, "__call__", draw)
    logits, tokens = torch.randn(2, 300), torch.zeros(2, 1, dtype=torch.long)
    chooser = Chooser(Settings(is_sampled=True, temperature=0.5, top_k=5, min_p=0.1), logits)
    assert torch.equal(chooser(logits, tokens), 2 * logits)
    for top_k in (None, MAX_TOP_K + 1):
        assert Chooser(Settings(is_sampled=True, top_k=top_k), logits)(logits, tokens).shape == (2, 1)


def own(*processors):
    return {"logits_processor": list(processors), "top_k": 0}


class ThirdRowStops(transformers.StoppingCriteria):
    def __call__(self, tokens, scores):
        return (torch.arange(len(tokens), device=tokens.device) == 2) & (tokens.shape[1] == 11)


CALLS = [
    CHAT | {"eos_token_id": list(range(2, 20)), "min_new_tokens": 3},
    CHAT | {"no_repeat_ngram_size": 2, "min_p": 0.2},
    CHAT | {"typical_p": 0.9},
    CHAT | {"output_scores": True},
    {"top_k": 0, "top_p": 0.6},
    {"do_sample": False, "eos_token_id": list(range(2, 30)), "min_new_tokens": 2, "repetition_penalty": 1.3},
    {"eos_token_id": 5, "stopping_criteria": [ThirdRowStops()]},
    {"stopping_criteria": [ThirdRowStops()]},
    own(transformers.TopPLogitsWarper(0.01, min_tokens_to_keep=4)),
    own(transformers.MinPLogitsWarper(0.99, min_tokens_to_keep=4)),
    own(transformers.TopKLogitsWarper(1, min_tokens_to_keep=4)),
    own(transformers.TopKLogitsWarper(3, filter_value=-1.0)),
    own(transformers.TopPLogitsWarper(0.5), transformers.TemperatureLogitsWarper(3.0)),
    own(transformers.RepetitionPenaltyLogitsProcessor(9.0, prompt_ignore_length=6)),
    own(transformers.RepetitionPenaltyLogitsProcessor(9.0, prompt_ignore_length=9)),
]


@pytest.mark.parametrize("device", DEVICES)
def test_generate_chooses_as_transformers_does(device, monkeypatch):
    """A GPU's kernels round otherwise than the model, so transformers gets the loop's own logits."""
    if device == "cpu":
        decode_with_references(monkeypatch)
    model = language_model("llama", device, torch.float32 if device == "cpu" else torch.bfloat16)
    fast, inputs = qplug.graphed(model), prompts(4, 9, 6, device=device)
    inputs |= {"do_sample": True, "max_new_tokens": 16, "return_dict_in_generate": True}
    for call in CALLS:
        torch.manual_seed(1)
        ours = fast.generate(**inputs | call, output_logits=True)
        assert fast.generate.implementation == DECODE_LOOP
        logits = iter([*ours.logits, ours.logits[-1]])
        with model.lm_head.register_forward_hook(lambda *_, logits=logits: next(logits)[:, None]):
            torch.manual_seed(1)
            theirs = model.generate(**inputs | call)
        assert torch.equal(ours.sequences, theirs.sequences), call
        torch.testing.assert_close(ours.scores, theirs.scores)


def test_sampling_from_nan_is_an_error(monkeypatch):
    decode_with_references(monkeypatch)
    model = language_model("llama")
    model.lm_head.weight.data[3] = math.nan
    with pytest.raises(RuntimeError, match="no token can be sampled"):
        qplug.graphed(model).generate(**prompts(3), **CHAT, do_sample=True, max_new_tokens=3)
