"""The decode loop's optional members of a decoder, on one that is built on the model's own forward."""

import copy

import pytest
import torch
import transformers
from language_models import language_model, prompts
from vision_language_models import HYBRID, IMAGE, gemma3, gemma4, qwen

from qplug.graphs.decode_loop import decode, unsupported_argument
from qplug.graphs.prompt import empty_cache

WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 5}


class TextDecoder:
    is_recurrent = True

    def __init__(self, model):
        self.model, self.start = model, None

    def prefill(self, tokens, padding, positions, max_length):
        assert positions.shape == tokens.shape
        self.start, self.cache, self.padding = "prefill", empty_cache(self.model), padding
        self.length, self.max_length = 0, max_length
        return self.forward(tokens, positions)

    def step(self, tokens):
        assert tokens.shape[1] == self.length + 1 < self.max_length
        return self.forward(tokens[:, -1:], self.position + 1)

    def forward(self, tokens, positions):
        self.length, self.position = self.length + tokens.shape[1], positions[:, -1:]
        mask = (torch.arange(self.length) >= self.padding[:, None]).long()
        inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}
        return self.model(**inputs, past_key_values=self.cache).logits[:, -1]

    def fill_cache(self, cache, length):
        assert length == self.length
        cache.layers = copy.deepcopy(self.cache.layers)


class ResumingDecoder(TextDecoder):
    def resume(self, cache, tokens, padding, positions, max_length):
        assert type(cache) is transformers.DynamicCache
        assert positions.shape == tokens.shape == (len(padding), cache.get_seq_length())
        self.start, self.cache, self.padding = "resume", cache, padding
        self.length, self.max_length, self.position = tokens.shape[1], max_length, positions[:, -1:]


def through(decoder, **call):
    """Give the loop's output for the call, or its reason for stepping aside."""

    def sample(model, tokens, logits_processor, stopping_criteria, generation_config, **arguments):
        return unsupported_argument(generation_config, arguments, model, decoder) or decode(
            decoder, model, tokens, logits_processor, stopping_criteria, generation_config, **arguments
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.GenerationMixin, "_sample", sample)
        return decoder.model.generate(**WITH_LOGITS | call)


def assert_served(model, start, call, reference=None):
    decoder = ResumingDecoder(model)
    ours, theirs = through(decoder, **call), model.generate(**WITH_LOGITS | (reference or call))
    assert decoder.start == start, ours
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=0)
    assert ours.past_key_values.get_seq_length() == decoder.length
    return ours, theirs


@pytest.mark.parametrize("make", [qwen, gemma3, gemma4])
def test_the_model_reads_images_and_the_decoder_reads_text(make):
    model, inputs = make()
    assert_served(model, "resume", inputs)
    assert through(TextDecoder(model), **inputs).endswith("is given")
    text = prompts(7, 3)
    text["input_ids"].clamp_(max=IMAGE - 1)
    marks = {name: torch.zeros_like(text["input_ids"]) for name in inputs if name.endswith("type_ids")}
    assert_served(model, "prefill", text | marks)
    assert_served(model, "resume", text | {"prefill_chunk_size": 4}, text)


def test_a_prompt_that_ends_inside_an_image_steps_aside():
    model, inputs = qwen(end=0)
    assert "each rotary axis" in through(ResumingDecoder(model), **inputs)


@pytest.mark.parametrize("with_tokens", [False, True])
def test_embeddings_are_read_by_the_model(with_tokens):
    model, inputs = language_model("llama"), prompts(4, 9)
    inputs |= {"inputs_embeds": torch.randn(2, 9, 128), "repetition_penalty": 1.5}
    if not with_tokens:
        del inputs["input_ids"]
    assert_served(model, "resume", inputs | {"cache_implementation": "static"}, inputs)


def test_a_recurrent_state_stops_at_the_last_token_that_is_kept():
    model, inputs = language_model("Qwen3_5Text", **HYBRID), prompts(6)
    end = int(model.generate(**inputs, max_new_tokens=3)[0, -1])
    ours, theirs = assert_served(model, "prefill", inputs | {"eos_token_id": end})
    assert ours.sequences.shape[1] <= 9
    with torch.no_grad():
        after = [
            model(each.sequences[:, -1:], past_key_values=each.past_key_values) for each in (ours, theirs)
        ]
    torch.testing.assert_close(after[0].logits, after[1].logits)


@pytest.mark.parametrize(
    ("family", "call", "reason"),
    [
        ("llama", {"use_cache": False}, "use_cache is False"),
        ("llama", {"is_causal": False}, "is_causal is given"),
        ("llama", {"logits_to_keep": torch.tensor([0])}, "logits_to_keep is given"),
        ("llama", {"is_assistant": True}, "the model drafts tokens for another"),
        ("GPT2", {"token_type_ids": torch.zeros(1, 4, dtype=torch.long)}, "token_type_ids is given"),
    ],
)
def test_a_call_that_changes_the_later_steps_steps_aside(family, call, reason):
    assert through(ResumingDecoder(language_model(family)), **prompts(4), **call) == reason


def test_chunks_need_a_decoder_that_resumes():
    decoder = TextDecoder(language_model("llama"))
    assert through(decoder, **prompts(6), prefill_chunk_size=4) == "prefill_chunk_size is given"
