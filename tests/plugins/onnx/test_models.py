"""Whole models, at other shapes than they were traced on."""

import pytest
import torch
import transformers
from onnx_graphs import exported
from tiny_models import gpt2, mlp, relative_error
from torch import nn

import qplug

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 99, "max_position_embeddings": 64, "initializer_range": 0.1}
MODERN = {"local_attention": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DEBERTA = {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]}
RESNET = {"embedding_size": 64, "hidden_sizes": [128, 256], "depths": [1, 1]}
# Its products are in FP32 in torch too, so any difference is the trace's.
EXACT = "int8-weights:kernel=reference:embeddings=same"
extended, slow = pytest.mark.extended, pytest.mark.slow


def built(name, variant, **settings):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings)).eval().requires_grad_(False)
    qplug.quantize(model, variant)
    return model


def padded(lengths, names):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    inputs = {"input_ids": torch.randint(3, 99, mask.shape) * mask, "attention_mask": mask}
    inputs["token_type_ids"] = torch.randint(2, mask.shape) * mask
    return {name: inputs[name] for name in names}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        pytest.param("BertForSequenceClassification", {}, marks=extended),
        pytest.param("ModernBertModel", MODERN, marks=extended),
        pytest.param("DebertaV2ForTokenClassification", DEBERTA, marks=slow),
        pytest.param("DistilBertForQuestionAnswering", {"hidden_dim": 128}, marks=slow),
        pytest.param("XLMRobertaForMaskedLM", {"type_vocab_size": 1}, marks=slow),
        pytest.param("MPNetModel", {}, marks=slow),
        pytest.param("AlbertModel", {}, marks=slow),
        pytest.param("T5EncoderModel", {"d_ff": 128, "d_kv": 32}, marks=slow),
        pytest.param("Qwen3Model", {"num_key_value_heads": 1, "head_dim": 32}, marks=slow),
    ],
)
def test_a_text_model_takes_any_batch_and_length(tmp_path, name, changes):
    model = built(name, EXACT, **TEXT | changes)
    run = exported(model, tmp_path)
    assert {tuple(each) for each in run.shapes.values()} == {("batch_size", "sequence_length")}
    for lengths in ([1], [50, 3, 29]):
        inputs = padded(lengths, run.shapes)
        for key, output in run(**inputs).items():
            expected, mask = model(**inputs)[key], inputs["attention_mask"].bool()
            where = mask if expected.shape[:2] == mask.shape else ...
            assert output.isfinite().all()
            assert relative_error(output[where], expected[where]) < 1e-4, key


@extended
def test_attention_is_exported_in_floats_for_any_length(tmp_path):
    model = built(
        "BertModel",
        "dense:attention=int8",
        **TEXT | {"num_attention_heads": 1, "max_position_embeddings": 2000},
    )
    run = exported(model, tmp_path)
    inputs = padded([1100], run.shapes)
    assert relative_error(run(**inputs)["last_hidden_state"], model(**inputs).last_hidden_state) < 0.02


@extended
def test_rounded_tokens_depend_on_neither_padding_nor_their_batch(tmp_path):
    model = built("BertModel", "dense", **TEXT)
    run = exported(model.to(torch.bfloat16), tmp_path)
    inputs = padded([9, 40, 17], run.shapes)
    together, alone = run(**inputs), run(**{name: each[:1, :9] for name, each in inputs.items()})
    assert relative_error(together["last_hidden_state"][:1, :9], alone["last_hidden_state"]) < 1e-5
    assert relative_error(together["pooler_output"], model.float()(**inputs).pooler_output) < 0.02


@pytest.mark.parametrize(
    ("name", "settings", "variant", "size", "limit"),
    [
        pytest.param("ResNetForImageClassification", RESNET, "dense", (37, 50), 0.03, marks=extended),
        pytest.param("ViTModel", SIZES | {"image_size": 32}, EXACT, None, 1e-4, marks=extended),
        pytest.param("Dinov2Model", SIZES | {"image_size": 28}, EXACT, None, 1e-4, marks=slow),
        pytest.param(
            "ConvNextModel",
            RESNET | {"num_stages": 2, "hidden_sizes": [64, 128]},
            EXACT,
            (40, 56),
            1e-4,
            marks=slow,
        ),
    ],
)
def test_a_vision_model_takes_any_batch_and_the_sizes_that_it_can(
    tmp_path, name, settings, variant, size, limit
):
    model = built(name, variant, **settings)
    run = exported(model, tmp_path)
    sides = ["height", "width"] if size else [model.config.image_size] * 2
    assert run.shapes == {"pixel_values": ["batch_size", 3, *sides]}
    for batch in (1, 3):
        images = torch.randn(batch, 3, *(size or sides))
        for key, output in run(pixel_values=images).items():
            assert relative_error(output, model(images)[key]) < limit, key


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layers = nn.Embedding(9, 64), mlp()

    def forward(self, tokens, factor=1):
        states = self.layers(self.table(tokens))
        return factor * (states if tokens.shape[1] < 8 else -states)


def test_a_module_of_ones_own_keeps_its_hooks_and_an_axis_that_decides_a_branch_is_fixed(tmp_path):
    model, tokens = Branching(), torch.ones(1, 5, dtype=torch.int64)
    qplug.quantize(model, EXACT)
    model.layers[0].register_forward_hook(lambda layer, inputs, output: output + 1)
    with pytest.warns(UserWarning, match="sequence_length is fixed at 5"):
        run = exported(model, tmp_path, (tokens, 3))
    assert run.shapes == {"tokens": ["batch_size", 5]}
    assert relative_error(run(tokens=tokens)["output"], model(tokens, 3)) < 1e-5


class Deciding(Branching):
    def forward(self, tokens):
        return self.layers(self.table(tokens)) if tokens.sum() > 0 else tokens


@pytest.mark.parametrize(
    ("make", "variant", "example", "message"),
    [
        (mlp, "int4", None, "has none; pass companions={'example_inputs'"),
        (mlp, "int4", {"input": torch.ones(2, 64), "more": [torch.ones(2)]}, "split 'more'"),
        (gpt2, "int4", None, "GPT2LMHeadModel generates"),
        (Deciding, "int4", torch.ones(2, 3, dtype=torch.int64), "cannot trace Deciding"),
        (mlp, "nvfp4", torch.ones(2, 64), "no integer multiples.*quantize as dense or"),
        (mlp, "int4:minimums=true", torch.ones(2, 64), "the whole float model as int4$"),
    ],
)
def test_what_it_cannot_hold_is_refused_with_advice(tmp_path, make, variant, example, message):
    model = make()
    qplug.quantize(model, variant)
    with pytest.raises(qplug.UsageError, match=message):
        exported(model, tmp_path / "out", example)
    assert not list(tmp_path.iterdir())
