"""`attention=int8` on whole models: what it takes, what it leaves, and what it says."""

import copy
import pickle

import diffusers
import pytest
import torch
import transformers
from block_models import fuse_on_the_cpu, output, programs
from tiny_models import relative_error
from torch import nn
from torch.nn import functional

import qplug
from qplug_fusion.traced import steps
from qplug_fusion.traced.attention import AttentionStep
from qplug_kernels.attention import dispatch, reference

pytestmark = pytest.mark.filterwarnings("error:.*unfused", "error:attention=int8", "ignore:.*no smaller")
VARIANT = "dense:attention=int8"


class Mixer(nn.Module):
    """A user's own attention, whose name does not say so."""

    def __init__(self, width=64):
        super().__init__()
        self.num_heads = 2
        self.qkv, self.out = nn.Linear(32, 6 * width), nn.Linear(2 * width, 32)

    def forward(self, x, **options):
        query, key, value = self.qkv(x).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value=value, **options)
        return self.out(mixed.transpose(1, 2).flatten(2))


def wan():
    """Its blocks attend over 1,024 tokens of video, and then over 5 of text."""
    sizes = {
        "num_layers": 2,
        "attention_head_dim": 64,
        "num_attention_heads": 2,
        "text_dim": 24,
        "ffn_dim": 64,
    }
    return diffusers.WanTransformer3DModel(**sizes).eval(), {
        "hidden_states": torch.randn(1, 16, 4, 32, 32),
        "encoder_hidden_states": torch.randn(1, 5, 24),
        "timestep": torch.tensor([700.0]),
    }


def pair(model, variant=VARIANT):
    """The model with float attention and with 8-bit attention, and the latter's summary."""
    plain, rounded = copy.deepcopy(model), copy.deepcopy(model)
    qplug.quantize(plain, variant.replace("attention=int8", "attention=float"))
    return plain, rounded, qplug.quantize(rounded, variant)


def attention_in(summary):
    return [name for name in summary.implementation.split("+") if "attention" in name]


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"scale": 0.3}])
def test_a_long_call_gets_the_references_result(options):
    plain, rounded, summary = pair(Mixer())
    x = torch.randn(1, 1024, 32)
    assert attention_in(summary) == []
    heads = plain.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    expected = plain.out(reference.attend(*heads, options.get("scale", 0.125)).transpose(1, 2).flatten(2))
    assert torch.equal(rounded(x, **options), expected)
    assert not torch.equal(plain(x, **options), expected)
    assert attention_in(summary) == ["int8 attention (reference)"]


@pytest.mark.parametrize(
    ("width", "tokens", "options", "reason"),
    [
        (64, 1023, {}, "short"),
        (72, 1024, {}, "heads of 72"),
        (64, 1024, {"is_causal": True}, "causal"),
        (64, 1024, {"attn_mask": torch.arange(1024)[None] < 900}, "masked"),
    ],
)
@torch.no_grad()
def test_other_calls_keep_torchs_attention_and_say_why(width, tokens, options, reason):
    plain, rounded, summary = pair(Mixer(width))
    x = torch.randn(1, tokens, 32)
    assert torch.equal(rounded(x, **options), plain(x, **options))
    assert attention_in(summary) == [f"float attention ({reason})"]


def test_gradients_pass_through_torchs_attention():
    plain, rounded, summary = pair(Mixer())
    x = torch.randn(1, 1024, 32, requires_grad=True)
    assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in (plain, rounded)))
    assert attention_in(summary) == ["float attention (training)"]


@torch.no_grad()
def test_autocast_gives_its_own_dtype():
    plain, rounded, summary = pair(Mixer())
    x = torch.randn(1, 1024, 32)
    with torch.autocast("cpu"):
        results = rounded(x), plain(x)
    assert results[0].dtype == results[1].dtype and relative_error(*results) < 0.03
    assert attention_in(summary) == ["int8 attention (reference)"]


def test_another_card_keeps_torchs_attention_unless_the_reference_is_asked_for(monkeypatch):
    monkeypatch.setattr(dispatch, "choose_kernel", lambda requested, device: "sm80")
    card, call = torch.device("cuda"), dispatch.Call(*torch.zeros(3, 1, 1, 1024, 64))
    assert dispatch.obstacle(call, dispatch.implementation("auto", card)) == "no sm90 kernel"
    assert dispatch.implementation("reference", card) == "reference"
    assert dispatch.obstacle(call, "sm90") == "float32"
    assert dispatch.obstacle(call._replace(value=call.value[..., :32]), "reference") == "unusual shapes"


def test_attention_that_is_written_out_is_reported():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, attn_implementation="eager", **sizes))
    summary = qplug.quantize(model.eval(), VARIANT)
    output(model, {"pixel_values": torch.randn(1, 3, 32, 32)})
    assert attention_in(summary) == ["float attention (not torch's SDPA)"]


def test_a_model_without_attention_gets_a_warning():
    with pytest.warns(UserWarning, match="attention=int8 changes nothing"):
        qplug.quantize(nn.Sequential(nn.Linear(64, 64)), VARIANT)


def test_excluded_blocks_keep_their_attention():
    model, call = wan()
    summary = qplug.quantize(model, f"{VARIANT}:exclude=blocks.0.*")
    output(model, call)
    assert [hasattr(block.attn1, "qplug_implementation") for block in model.blocks] == [False, True]
    assert attention_in(summary) == ["int8 attention (reference)", "float attention (short)"]


def test_it_is_saved_with_the_model(tmp_path):
    model, call = wan()
    plain, rounded, _ = pair(model)
    expected = output(rounded, call)
    assert 0 < relative_error(expected, output(plain, call)) < 0.01
    qplug.save(rounded, tmp_path / "ours")
    rounded.save_pretrained(tmp_path / "theirs")
    copies = [qplug.load(tmp_path / "ours"), type(model).from_pretrained(tmp_path / "theirs")]
    for each in (*copies, copy.deepcopy(rounded), pickle.loads(pickle.dumps(rounded))):
        assert torch.equal(output(each, call), expected)


@torch.no_grad()
def test_attention_that_is_a_fused_block_itself_is_pickled():
    _, rounded, _ = pair(nn.Sequential(Mixer(), Mixer()))
    again, x = pickle.loads(pickle.dumps(rounded)), torch.randn(1, 1024, 32)
    assert type(again[0]) is type(rounded[0]) and type(again[0]).own_class.own_class is Mixer
    assert torch.equal(again(x), rounded(x))


@torch.no_grad()
def test_torch_compile_takes_it_whole():
    attention, x = pair(wan()[0])[1].blocks[0].attn1, torch.randn(1, 1024, 128)
    assert torch.equal(torch.compile(attention, backend="aot_eager", fullgraph=True)(x), attention(x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def test_a_fused_block_replays_it(device, monkeypatch):
    model, call = wan()
    if device == "cpu":
        fuse_on_the_cpu(monkeypatch)
    else:
        model, call = model.cuda().bfloat16(), {name: x.cuda().bfloat16() for name, x in call.items()}
    plain, rounded, summary = pair(model, VARIANT + ":kernel=reference" * (device == "cpu"))
    first = output(rounded, call)
    assert torch.equal(output(rounded, call), first)
    assert 0 < relative_error(first, output(plain, call)) < 0.02
    for program in programs(rounded):
        calls = [step._call.name for step in program.steps if isinstance(step, steps.CallStep)]
        takes_formulas = any(isinstance(step, AttentionStep) for step in program.steps)
        assert ("int8_attention" in calls, takes_formulas) == (device == "cpu", device == "cuda")
    assert len(programs(rounded)) == 2
    assert f"int8 attention ({'reference' if device == 'cpu' else 'sm90'})" in attention_in(summary)
    if device == "cuda":
        assert torch.equal(output(qplug.graphed(rounded), call), first)
