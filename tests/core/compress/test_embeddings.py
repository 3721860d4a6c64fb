import copy
import pickle
import statistics

import diffusers
import pytest
import tiny_models
import torch
import transformers
from expert_models import TOKENS, logits
from fake_backends import PlainInt8, install_backend
from language_models import language_model
from tiny_models import relative_error
from torch import nn

import qplug
from qplug.measure.memory import stored_bytes
from qplug.variants.recipe import Recipe


def tied(family="llama", variant="int4:embeddings=true"):
    model = language_model(family, tie_word_embeddings=True)
    qplug.quantize(model, variant)
    return model


@pytest.mark.parametrize("variant", ["dense", "sparse", "int4", "fp8"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_tables_and_heads_get_8_bit_rows_whatever_the_backend(variant, is_tied):
    model = language_model("llama", tie_word_embeddings=is_tied)
    table, head = model.model.embed_tokens, model.lm_head
    summary = qplug.quantize(model, f"{variant}:embeddings=true")
    assert list(summary.left_bytes) == ["biases, norms and other vectors"]
    assert isinstance(table, nn.Embedding)
    assert isinstance(model.lm_head, qplug.QuantizedLinear)
    assert relative_error(model.lm_head.dequantize(), head.weight) < 0.01
    assert stored_bytes(nn.ModuleList([table, model.lm_head])) == (2 - is_tied) * (96 * (128 + 4) + 4)
    torch.testing.assert_close(table(TOKENS), table.weight[TOKENS])


def test_a_tie_outlives_casts_copies_and_tie_weights():
    model = tied()
    model.tie_weights()
    for again in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert again.lm_head is again.model.embed_tokens.rows
        assert torch.equal(logits(again), logits(model))
    assert model.bfloat16().model.embed_tokens(TOKENS).dtype == torch.bfloat16


def test_a_tied_table_is_stored_once_and_loads_in_other_classes(tmp_path):
    model = tied()
    qplug.save(model, tmp_path / "saved")
    model.save_pretrained(tmp_path / "whole")
    model.model.save_pretrained(tmp_path / "body")
    for folder in ("saved", "whole", "body"):
        stored = (tmp_path / folder / "model.safetensors").read_bytes()
        assert stored.count(model.lm_head.values.numpy().tobytes()) == 1
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert loaded.lm_head is loaded.model.embed_tokens.rows
        assert torch.equal(logits(loaded), logits(model))
        body = transformers.AutoModel.from_pretrained(tmp_path / folder)
        assert torch.equal(body(TOKENS)[0], model.model(TOKENS)[0])


@pytest.mark.parametrize("make", [tiny_models.gpt2, tiny_models.t5, lambda: language_model("gemma3")])
@torch.no_grad()
def test_position_tables_shared_tables_and_scaled_tables(tmp_path, make):
    model = make()
    arguments = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if make is tiny_models.t5 else {})
    expected = model(**arguments).logits
    summary = qplug.quantize(model, "dense:embeddings=true")
    assert summary.coverage > 0.95
    assert relative_error(model(**arguments).logits, expected) < 0.08
    qplug.save(model, tmp_path)
    for again in (qplug.load(tmp_path), type(model).from_pretrained(tmp_path)):
        assert torch.equal(again(**arguments).logits, model(**arguments).logits)


@pytest.mark.extended
@torch.no_grad()
def test_a_diffusers_model_with_a_table_loads(tmp_path):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1, "sample_size": 4}
    model, variant = (
        diffusers.DiTTransformer2DModel(num_embeds_ada_norm=9, **sizes).eval(),
        "dense:embeddings=true",
    )
    model.save_pretrained(tmp_path / "float")
    assert any(name.endswith(".rows") for name in qplug.quantize(model, variant).quantized)
    model.save_pretrained(tmp_path / "compressed")
    loaded, report = type(model).from_pretrained(tmp_path / "compressed", output_loading_info=True)
    assert not any(report.values())
    streamed = type(model).from_pretrained(
        tmp_path / "float", quantization_config=qplug.hf.QplugConfig(variant)
    )
    inputs = (torch.randn(2, 4, 4, 4), torch.tensor([1, 2]), torch.tensor([3, 4]))
    for again in (loaded, streamed):
        assert torch.equal(again(*inputs).sample, model(*inputs).sample)


def test_a_strangers_backend_meets_no_table_and_no_head(monkeypatch):
    def quantize_layer(layer, name):
        assert ".layers." in name
        return PlainInt8(layer)

    install_backend(monkeypatch, "plain", quantize_layer=quantize_layer)
    assert qplug.quantize(language_model("llama"), "plain:embeddings=true:protect=false").coverage > 0.95


def test_options_and_recipes_choose_tables():
    assert "rotate=True, kernel=reference" in repr(
        tied(variant="int4:embeddings=true:kernel=reference").lm_head
    )
    for variant in ("int4:embeddings=unrotated", "dense:embeddings=true:rotate=false"):
        assert "rotate=False" in repr(tied(variant=variant).lm_head)
    assert type(tied(variant="int4:embeddings=true:exclude=model.embed_tokens").lm_head) is nn.Linear
    model = language_model("llama")
    summary = qplug.quantize(model, Recipe({"*": "int4", "lm_head": "int4:embeddings=true"}))
    assert summary.skipped == {"model.embed_tokens": "embedding tables"}
    assert type(model.model.embed_tokens) is nn.Embedding


def test_tables_that_do_more_than_look_up_or_would_grow_are_left():
    class Sliced(nn.Embedding):
        def forward(self, length):
            return self.weight[:length]

    tables = [nn.Embedding(9, 64, max_norm=1), Sliced(9, 64), nn.Embedding(9, 8), nn.Embedding(9, 64)]
    assert qplug.quantize(nn.ModuleList(tables), "dense:embeddings=true").quantized == ["3.rows"]


def test_a_lookup_takes_any_shape_and_refuses_unknown_tokens():
    table = tied().model.embed_tokens
    for tokens in (TOKENS[:0], TOKENS[0, 0], TOKENS.T.int()):
        assert table(tokens).shape == (*tokens.shape, 128)
    for token in (-1, 96):
        with pytest.raises((IndexError, RuntimeError)):
            table(torch.tensor([token]))
    with torch.autocast("cpu"):
        under_autocast = table(TOKENS)
    assert torch.equal(under_autocast, table(TOKENS))


@pytest.mark.extended
def test_a_table_compiles_and_is_offloaded():
    from accelerate import cpu_offload

    model = tied()
    table, expected = model.model.embed_tokens, logits(model)
    assert torch.equal(torch.compile(table, fullgraph=True, backend="aot_eager")(TOKENS), table(TOKENS))
    cpu_offload(model, torch.device("cpu"), offload_buffers=True)
    assert model.lm_head.values.is_meta
    assert torch.equal(model(TOKENS).logits, expected)


@pytest.mark.hub
@pytest.mark.slow
@torch.no_grad()
def test_smollm2_fits_in_90_mb_at_little_cost(tmp_path, shared_data):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    baseline = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), copy.deepcopy(baseline)
    data, calibration = (str(shared_data / f"wikitext-{part}.txt") for part in ("eval", "calibration"))
    settings = qplug.Settings(
        seq_len=512, samples=8, data=data, calibration=calibration, calibration_samples=32
    )
    workload = qplug.text_workload(baseline, tokenizer, settings)

    def kl(batch):
        expected, found = (
            qplug.run_batch(each, batch).logits[:, :-1].log_softmax(-1) for each in (baseline, model)
        )
        return float((expected.exp() * (expected - found)).sum(-1).mean())

    qplug.quantize(model, "int4", workload.calibration)
    before = statistics.mean(map(kl, workload.evaluation))
    qplug.quantize(model, "int4:embeddings=true")
    added = statistics.mean(map(kl, workload.evaluation)) - before
    qplug.save(model.bfloat16(), tmp_path, companions={"tokenizer": tokenizer})
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    print(f"KL {before:.4f} + {added:.4f}, {size / 1e6:.1f} MB")
    assert added <= 0.005
    assert size <= 90e6
