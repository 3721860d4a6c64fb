"""A family is a description: this one is Llama's arithmetic under other names."""

import torch
import transformers
from fake_backends import install_plugin
from language_models import SIZES, decode_with_references, prompts, varied
from torch import nn
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

import qplug
from qplug.graphs.generation import DECODE_LOOP
from qplug_fusion.language.attention import Attention
from qplug_fusion.language.family import Family
from qplug_fusion.language.feed_forward import GatedMlp
from qplug_fusion.language.parts import LanguageModel, Layer
from qplug_fusion.language.projections import Reading, Writing
from qplug_kernels.decoder.terms import Heads, RmsNorm


class Scaling(nn.RMSNorm):
    pass


class Turning(LlamaRotaryEmbedding):
    pass


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2, self.act = Scaling(128, 1e-6), Scaling(128, 1e-6), nn.SiLU()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(128, width) for width in (128, 64, 64, 128))
        self.w1, self.w3, self.w2 = nn.Linear(128, 192), nn.Linear(128, 192), nn.Linear(192, 128)

    def forward(self, x, angles):
        q, k, v = (
            w(self.ln_1(x)).unflatten(2, (-1, 32)).transpose(1, 2) for w in (self.wq, self.wk, self.wv)
        )
        q, k = apply_rotary_pos_emb(q, k, *angles)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.wo(mixed.transpose(1, 2).flatten(2))
        return x + self.w2(self.act(self.w1(self.ln_2(x))) * self.w3(self.ln_2(x)))


class OtherForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    def __init__(self, config):
        super().__init__(config)
        self.wte, self.turning = nn.Embedding(96, 128), Turning(config)
        self.stages = nn.ModuleList([Stage(), Stage()])
        self.ln_f, self.lm_head = Scaling(128, 1e-6), nn.Linear(128, 96)

    def forward(self, input_ids, **_):
        x = self.wte(input_ids)
        for stage in self.stages:
            x = stage(x, self.turning(x, torch.arange(x.shape[1])[None]))
        return CausalLMOutputWithPast(logits=self.lm_head(self.ln_f(x)))


def describe(model):
    def norm(module):
        return RmsNorm(module.weight.detach(), module.eps)

    layers = [
        Layer(
            Attention(Reading(norm(s.ln_1), [s.wq, s.wk, s.wv]), Heads(4, 2, 32, 32**-0.5), Writing(s.wo)),
            GatedMlp(norm(s.ln_2), [s.w1, s.w3], s.act, Writing(s.w2)),
        )
        for s in model.stages
    ]
    return LanguageModel(model.wte, model.turning, layers, Reading(norm(model.ln_f), [model.lm_head]))


def test_a_description_alone_brings_a_family_into_the_loop(monkeypatch):
    decode_with_references(monkeypatch)
    install_plugin(monkeypatch, "qplug.fusions", "other", Family(__name__, describe))
    model = varied(OtherForCausalLM(transformers.LlamaConfig(**SIZES)))
    fast = qplug.graphed(model)
    output = fast.generate(**prompts(7), max_new_tokens=9, return_dict_in_generate=True, output_logits=True)
    assert fast.generate.implementation == DECODE_LOOP
    expected = model(output.sequences[:, :-1]).logits[:, 6:]
    torch.testing.assert_close(torch.stack(output.logits, 1), expected, atol=2e-4, rtol=0)
