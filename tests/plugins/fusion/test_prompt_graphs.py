"""Short prompts are padded to few lengths, and each length is replayed from one graph."""

import pytest
import torch
from language_models import FAMILIES, decode_with_references, language_model, prompts

import qplug
from qplug.graphs.generation import DECODE_LOOP
from qplug.measure.capture import CaptureError
from qplug_fusion.language import prompt_graphs

WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def padded(monkeypatch):
    """Prompts are padded and captured as on a GPU, where a capture runs its function."""
    decode_with_references(monkeypatch)
    monkeypatch.setattr(prompt_graphs, "_has_graphs", lambda tokens: True)
    monkeypatch.setattr("qplug.graphs.generation._capture_for", lambda model: lambda step: (step(), step)[1])
    monkeypatch.setattr("qplug.graphs.capacity._FIRST_ROOM", 4)
    monkeypatch.setattr("qplug.graphs.capacity._CAPACITY_STEP", 4)


def assert_same(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_padding_leaves_no_trace(padded, family):
    model = language_model(family)
    fast = qplug.graphed(model)
    for lengths in [(9, 3), (4, 13)]:
        arguments = prompts(*lengths) | WITH_LOGITS | {"max_new_tokens": 7}
        assert_same(fast.generate(**arguments), model.generate(**arguments))
        assert fast.generate.implementation == DECODE_LOOP


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5 experts"])
def test_a_returned_cache_has_none_of_the_padding(padded, family):
    model = language_model(family)
    first = qplug.graphed(model).generate(**prompts(13), max_new_tokens=5, return_dict_in_generate=True)
    arguments = {"input_ids": first.sequences, "attention_mask": torch.ones_like(first.sequences)}
    arguments |= WITH_LOGITS | {"max_new_tokens": 5}
    continued = model.generate(**arguments, past_key_values=first.past_key_values)
    assert_same(continued, model.generate(**arguments))


def test_a_cache_that_is_filled_anew_is_padded_anew(padded):
    model = language_model("phi3", original_max_position_embeddings=16)
    arguments = prompts(12) | WITH_LOGITS | {"max_new_tokens": 12}
    assert_same(qplug.graphed(model).generate(**arguments), model.generate(**arguments, use_cache=False))


@pytest.mark.parametrize(
    ("shape", "length"),
    [((1, 1), 64), ((1, 512), 512), ((1, 513), 576), ((1, 1025), None), ((8, 20), 24), ((100, 3), 3)],
)
def test_a_batch_gains_few_tokens(padded, shape, length):
    assert prompt_graphs.replayed_length(torch.zeros(shape)) == length


def test_each_length_is_captured_once():
    captured = []
    graphs = prompt_graphs.PromptGraphs(torch.sum, lambda read: (captured.append(read), read)[1])
    sums = [int(graphs(torch.full((1, length), token))) for length, token in [(4, 1), (8, 2), (4, 3)]]
    assert (sums, len(captured)) == ([4, 16, 12], 2)


@pytest.mark.parametrize("error", [CaptureError, torch.OutOfMemoryError])
def test_prompts_that_cannot_be_captured_are_read_without_a_graph(error):
    def fail(read):
        raise error("no room. Details follow")

    graphs = prompt_graphs.PromptGraphs(torch.sum, fail)
    with pytest.warns(UserWarning, match="without a graph: no room$") as caught:
        sums = [int(graphs(torch.ones(1, length))) for length in (4, 8)]
    assert (sums, len(caught)) == ([4, 8], 1)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:.*without a graph")
@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt-oss", "qwen3.5 experts", "gemma4 experts"])
def test_a_graph_serves_other_prompts_as_a_new_one_would(family):
    model = language_model(family, "cuda", torch.bfloat16)
    qplug.quantize(model, "int4:method=nearest")
    fast = qplug.graphed(model)
    for lengths in [(30, 7), (70, 70), (2, 19), (32, 32), (65, 90)]:
        arguments = prompts(*lengths, device="cuda") | WITH_LOGITS | {"max_new_tokens": 1}
        used, new = (each.generate(**arguments) for each in (fast, qplug.graphed(model)))
        assert torch.equal(used.logits[0], new.logits[0])
        assert fast.generate.implementation == DECODE_LOOP
