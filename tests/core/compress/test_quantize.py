import copy
import gc
import pickle
import weakref

import pytest
import tiny_models
import torch
from accelerate import cpu_offload
from fake_backends import PlainInt8, install_backend, linear_only
from safetensors.torch import load_file, save_file
from tiny_models import relative_error
from torch import nn

import qplug
from qplug.compress.summary import QuantizeError
from qplug.variants.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("ignore:no layer was quantized")


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_in = nn.Conv2d(4, 8, 3)
        self.time_embedding = nn.Linear(8, 8)
        self.middle = nn.Conv2d(8, 8, 3)
        self.narrow = nn.Linear(8, 32)
        self.wide = nn.Linear(32, 8)
        self.conv_out = nn.Conv2d(8, 4, 3)
        self.head = nn.Linear(8, 8)

    def get_output_embeddings(self):
        return self.head


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "middle narrow wide"),
        (":protect=false", "conv_in time_embedding middle narrow wide conv_out head"),
        (":layers=linear", "narrow wide"),
        (":layers=conv", "middle"),
        (":min_k=32", "wide"),
        (":min_k=33", ""),
        (":include=w*+mid*", "middle wide"),
        (":include=*i*:exclude=middle+narrow", "wide"),
    ],
)
def test_filters(options, expected):
    model = Denoiser()
    summary = qplug.quantize(model, "dense" + options)
    assert summary.quantized == expected.split()
    assert summary.skipped.keys() == dict(model.named_children()).keys() - set(summary.quantized)
    changed = [name for name, child in model.named_children() if type(child) not in (nn.Linear, nn.Conv2d)]
    assert changed == summary.quantized


def test_the_summary_counts_reasons_and_warns_of_a_misspelled_glob():
    model = Denoiser()
    summary = qplug.quantize(model, "bnb:min_k=16:exclude=haed")
    assert str(summary).splitlines() == [
        "quantized 1 of 7 layers",
        "skipped 2: protected first or last layer",
        "skipped 1: protected time embedding",
        "skipped 1: fewer than 16 input channels",
        "skipped 1: fewer than 16 input features",
        "skipped 1: protected output head",
        "coverage: 13.7% of the parameters' bytes",
        "left 2.30 kB: protected first or last layer",
        "left 2.30 kB: fewer than 16 input channels",
        "left 1.02 kB: fewer than 16 input features",
        "left 304 B: biases, norms and other vectors",
        "left 256 B: protected time embedding",
        "left 256 B: protected output head",
        "warning: the glob 'haed' matches no layer",
        "warning: coverage is low: most of the model's bytes were left as they were",
    ]
    assert summary.implementation == "bitsandbytes"
    assert pickle.loads(pickle.dumps(summary)) == summary


class Scaled(nn.Linear):
    def forward(self, input):
        return 2 * super().forward(input)


def with_(layer, change):
    change(layer)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Scaled(8, 8), "own forward"),
        (lambda: with_(nn.Linear(8, 8), lambda layer: setattr(layer, "forward", abs)), "own forward"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), "computed"),
        (lambda: nn.utils.spectral_norm(nn.Linear(8, 8)), "computed"),
        (
            lambda: with_(nn.Linear(8, 8), lambda layer: layer.register_buffer("mask", torch.ones(8))),
            "more than",
        ),
        (
            lambda: with_(
                nn.Linear(8, 8), lambda layer: layer.register_state_dict_post_hook(lambda *_: None)
            ),
            "hooks",
        ),
        (lambda: cpu_offload(nn.Linear(8, 8), "cpu"), "quantize first"),
        (lambda: nn.Linear(8, 8, device="meta"), "meta device"),
        (lambda: nn.LazyLinear(8), "not a plain float tensor"),
        (lambda: nn.Linear(8, 8, dtype=torch.complex64), "not a plain float tensor"),
        (lambda: nn.MultiheadAttention(8, 2), "never calls the layer"),
    ],
)
def test_a_layer_that_cannot_be_replaced_safely_is_skipped_with_the_reason(make, reason):
    model = nn.Sequential(make(), nn.Linear(8, 8))
    summary = qplug.quantize(model, "dense")
    assert summary.quantized == ["1"]
    assert [reason in text for text in summary.skipped.values()] == [True]


def test_a_bare_layer_is_skipped_with_the_fix():
    with pytest.warns(UserWarning, match=r"wrap it in nn\.Sequential"):
        assert qplug.quantize(nn.Linear(8, 8), "dense").quantized == []


def test_weights_tied_through_a_view_stay_tied():
    encoder, decoder = nn.Linear(8, 4), nn.Linear(4, 8)
    decoder.weight = nn.Parameter(encoder.weight.T)
    assert qplug.quantize(nn.Sequential(encoder, decoder), "dense").counts().skipped == {"tied weights": 2}


def test_a_shared_block_is_converted_once():
    block = nn.Sequential(nn.Linear(8, 8))
    model = nn.Sequential(block, block, block[0])
    assert qplug.quantize(model, "dense").quantized == ["0.0"]
    assert model[2] is block[0]


def test_hooks_keep_their_handles_and_attributes_are_kept():
    model, input = tiny_models.mlp(), torch.randn(3, 64)
    seen = []
    handle = model[0].register_forward_hook(
        lambda module, args, kwargs, out: seen.append(module), with_kwargs=True
    )
    model[0].register_full_backward_hook(lambda *_: seen.append("backward"))
    model[0].role = "query"
    qplug.quantize(model, "dense")
    model(input.requires_grad_()).sum().backward()
    handle.remove()
    model(input)
    assert seen == [model[0], "backward"]
    assert model[0].role == "query"


@pytest.mark.parametrize("variant", ["dense", "bnb"])
@torch.no_grad()
def test_gpt2(variant):
    model, tokens = tiny_models.gpt2(), torch.randint(50, (2, 9))
    reference = model(tokens).logits
    summary = qplug.quantize(model, f"{variant}:protect=false")
    assert (len(summary.quantized), summary.skipped) == (8, {"lm_head": "tied weights"})
    assert model.lm_head.weight is model.transformer.wte.weight
    assert 0 < relative_error(model(tokens).logits, reference) < 0.03


def test_a_conv1d_whose_parent_reads_the_transposed_weight_is_skipped():
    from transformers.pytorch_utils import Conv1D

    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.called = Conv1D(8, 8), Conv1D(8, 8)
            nn.init.ones_(self.called.weight)

        def forward(self, input):
            return self.called(input @ self.read.weight)

    assert qplug.quantize(Parent(), "dense").quantized == ["called"]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@torch.no_grad()
def test_lora_on_gpt2_from_a_saved_adapter(tmp_path, when, dora):
    import peft

    model, tokens = tiny_models.gpt2(), torch.randint(50, (2, 9))
    plain = model(tokens).logits
    config = peft.LoraConfig(target_modules=["c_attn", "c_proj"], init_lora_weights=False, use_dora=dora)
    trained = peft.get_peft_model(copy.deepcopy(model), config).eval()
    trained.save_pretrained(tmp_path)
    expected = trained(tokens).logits
    assert relative_error(expected, plain) > 0.3

    if when == "before":
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    summary = qplug.quantize(model, "bnb:exclude=*c_fc")
    if when == "after":
        model = peft.PeftModel.from_pretrained(model, tmp_path)
    assert len(summary.quantized) == (0 if dora and when == "before" else 6)
    assert relative_error(model(tokens).logits, expected) < 0.03
    if summary.quantized:
        with pytest.raises(qplug.UsageError, match="before quantizing"):
            model.merge_and_unload()


@pytest.mark.parametrize("variant", ["dense", "bnb"])
def test_a_diffusers_pipeline_samples_also_with_offloading(variant):
    pipeline = tiny_models.ddim_pipeline()
    reference = tiny_models.sample(pipeline)
    with pytest.raises(qplug.UsageError, match=r"pass pipeline\.unet"):
        qplug.quantize(pipeline, variant)
    assert qplug.quantize(pipeline.unet, variant).quantized
    images = tiny_models.sample(pipeline)
    assert 0 < relative_error(images, reference) < 0.05
    cpu_offload(pipeline.unet, "cpu", offload_buffers=True)
    assert torch.equal(tiny_models.sample(pipeline), images)


@torch.no_grad()
def test_a_transformer_encoder_with_padding_runs_the_compressed_layers():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2).eval()
    input, padding = torch.randn(2, 5, 32), torch.tensor([[0, 0, 0, 1, 1], [0] * 5]).bool()
    reference = model(input, src_key_padding_mask=padding)
    assert len(qplug.quantize(model, "dense:include=layers.1.*").quantized) == 2
    assert (
        0 < relative_error(model(input, src_key_padding_mask=padding)[~padding], reference[~padding]) < 0.02
    )


def test_quantizing_twice_warns_and_changes_nothing():
    model = Denoiser()
    qplug.quantize(model, "dense")
    layers = list(model.children())
    with pytest.warns(UserWarning, match="already quantized"):
        summary = qplug.quantize(model, "dense")
    assert (summary.quantized, list(model.children())) == ([], layers)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_nonfinite_weight_is_refused_by_name_before_any_change(value):
    model = tiny_models.mlp()
    model[3].weight.data[1, 2] = value
    with pytest.raises(qplug.UsageError, match="weight of the layer '3'"):
        qplug.quantize(model, "dense")
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("fault", [MemoryError("no room"), KeyboardInterrupt()])
def test_a_fault_halfway_leaves_a_running_model_and_says_what_was_converted(monkeypatch, fault):
    def quantize_layer(layer, name):
        if name == "3":
            raise fault
        return PlainInt8(layer)

    install_backend(monkeypatch, "flaky", quantize_layer=quantize_layer)
    model, input = tiny_models.mlp(), torch.randn(3, 64)
    reference = model(input)
    with pytest.raises(
        (QuantizeError, KeyboardInterrupt), match=r"1 of its layers converted \(0\)"
    ) as caught:
        qplug.quantize(model, "flaky")
    if isinstance(fault, MemoryError):
        assert "flaky on the layer '3' failed: MemoryError: no room" in str(caught.value)
        assert caught.value.summary.quantized == ["0"]
    assert 0 < relative_error(model(input), reference) < 0.02


@pytest.mark.parametrize("answer", [lambda layer: layer, lambda layer: None])
def test_a_backend_that_changes_nothing_has_quantized_nothing(monkeypatch, answer):
    install_backend(monkeypatch, "idle", quantize_layer=answer)
    assert qplug.quantize(tiny_models.mlp(), "idle").counts().skipped == {"the backend left it unchanged": 2}


@pytest.mark.parametrize("hold", [lambda layer: [layer], lambda layer: {"a": (layer.forward,)}])
def test_a_layer_that_is_also_held_where_torch_does_not_look_is_skipped(hold):
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    model.steps = hold(model[1])
    summary = qplug.quantize(model, "dense")
    assert summary.quantized == ["0"]
    assert "plain attribute" in summary.skipped["1"]


def test_a_layer_that_was_rounded_in_place_counts_as_quantized(monkeypatch):
    def quantize_layer(layer):
        layer.weight.data.mul_(16).round_().div_(16)
        return layer

    install_backend(monkeypatch, "rounding", quantize_layer=quantize_layer)
    assert qplug.quantize(tiny_models.mlp(), "rounding").counts().quantized == 2


@pytest.mark.parametrize(
    ("variant", "calibration", "message"),
    [
        ("dense,bnb", None, "give one variant"),
        (["dense"], None, "give one variant"),
        ("coreml", None, "exports whole models"),
        ("dense", [], "one or more batches"),
        ("dense", "text.txt", "one or more batches"),
        ("dense", [torch.ones(2, 5)], "failed on a calibration batch"),
    ],
)
def test_wrong_calls(variant, calibration, message):
    with pytest.raises(qplug.UsageError, match=message):
        qplug.quantize(tiny_models.mlp(), variant, calibration)


def test_calibration_is_made_only_if_asked_for_and_unreached_layers_are_named():
    qplug.quantize(tiny_models.mlp(), "bnb", pytest.fail)
    model = nn.Sequential(nn.Identity(), nn.Linear(8, 8))
    model[0].unused = nn.Linear(8, 8)
    steps = []
    calibration = qplug.Calibration([torch.randn(40, 8)], "noise", ("only noise",))
    summary = qplug.quantize(model, "dense", lambda: calibration, progress=lambda *step: steps.append(step))
    assert steps == [(1, 2), (2, 2)]
    assert (summary.calibration_source, summary.warnings[0]) == ("noise", "only noise")
    assert "never reached 1 of the layers, such as '0.unused'" in summary.warnings[1]


@pytest.mark.parametrize("calibration", [None, torch.randn(4, 8)])
def test_each_float_weight_is_freed_as_the_walk_goes_on(calibration):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    weights = [weakref.ref(layer.weight) for layer in model]
    alive = []
    gc.disable()
    try:
        qplug.quantize(
            model,
            "dense",
            calibration,
            progress=lambda *_: alive.append(sum(w() is not None for w in weights)),
        )
    finally:
        gc.enable()
    assert all(count <= most for count, most in zip(alive, [4, 3, 2, 1], strict=True))


def test_a_recipe_mixes_backends_and_each_finalizes_once(monkeypatch, tmp_path):
    finalized = []
    hooks = {
        "quantize_layer": linear_only(PlainInt8),
        "finalize_model": lambda model: finalized.append(model),
    }
    install_backend(monkeypatch, "plain", **hooks)
    recipe = Recipe({"0": "plain", "1": "plain:min_k=1", "2": "bnb:kind=nf4", "3": "dense"})
    (tmp_path / "recipe.toml").write_text(recipe.to_toml())
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
    summary = qplug.quantize(model, tmp_path / "recipe.toml", [torch.randn(4, 8)])
    names = [type(layer).__name__ for layer in model]
    assert names == ["PlainInt8", "PlainInt8", "FourBitLinear", "Int8Linear", "Linear"]
    assert (summary.skipped, finalized) == ({"4": "left alone by the recipe"}, [model])


def test_a_model_quantized_under_inference_mode_still_takes_a_state_dict():
    model, other = tiny_models.mlp(), tiny_models.mlp()
    with torch.inference_mode():
        qplug.quantize(model, "dense")
    qplug.quantize(other, "dense")
    model.load_state_dict(other.state_dict())
    assert torch.equal(model(torch.ones(64)), other(torch.ones(64)))


class ByteWeight(PlainInt8):
    def __init__(self, layer):
        super().__init__(layer)
        self.register_buffer("weight", self.codes.view(torch.uint8).clone())


@torch.no_grad()
def test_a_plain_module_with_an_integer_weight_is_kept_from_t5s_cast(monkeypatch):
    install_backend(monkeypatch, "bytes", quantize_layer=linear_only(ByteWeight))
    model, tokens = tiny_models.t5(), torch.randint(50, (2, 9))
    reference = model(tokens, decoder_input_ids=tokens).logits
    summary = qplug.quantize(model, "bytes")
    assert {name.rpartition(".")[2] for name in summary.skipped} == {"wo", "lm_head"}
    assert relative_error(model(tokens, decoder_input_ids=tokens).logits, reference) < 0.05


def test_a_plain_module_is_adopted_as_a_linear_layer(monkeypatch):
    install_backend(monkeypatch, "plain", quantize_layer=linear_only(PlainInt8))
    model = tiny_models.mlp()
    original = model[0]
    qplug.quantize(model, "plain")
    layer = pickle.loads(pickle.dumps(model))[0]
    assert isinstance(layer, PlainInt8)
    assert isinstance(layer, nn.Linear)
    assert (repr(layer), list(layer.state_dict())) == ("PlainInt8()", ["codes", "scale_bits", "offset"])
    torch.testing.assert_close((layer.weight + 0, layer.bias), (layer.decoded(), original.bias))
    assert layer.half().weight.dtype == torch.float16


def test_tensors_that_a_model_plugin_kept_are_loaded_and_not_made_again():
    source, model = tiny_models.mlp()[:1], tiny_models.mlp()[:1]
    qplug.quantize(source, "dense")
    model[0].qplug_stored = {"dense": source[0].state_dict}
    qplug.quantize(model, "dense", pytest.fail)
    assert torch.equal(model(torch.ones(64)), source(torch.ones(64)))
    assert not hasattr(model[0], "qplug_stored")


def test_the_model_lets_go_of_the_float_file_that_it_was_mapped_from(tmp_path):
    model = tiny_models.mlp()
    save_file(model.state_dict(), tmp_path / "float.safetensors")
    mapped = load_file(tmp_path / "float.safetensors")
    model.load_state_dict(mapped, assign=True)
    qplug.quantize(model, "dense:include=0")
    addresses = {tensor.data_ptr() for tensor in model.state_dict().values()}
    assert addresses.isdisjoint(tensor.data_ptr() for tensor in mapped.values())


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
def test_calibration_on_cuda_builds_no_kernel_and_leaves_the_real_ones_in_use(offload):
    home = "cpu" if offload else "cuda"
    model, input = tiny_models.mlp().to(home), torch.randn(40, 64, device=home)
    reference, used = model(input), set()
    model[0].register_forward_hook(lambda layer, *_: used.add(getattr(layer, "qplug_implementation", None)))
    qplug.quantize(model, "dense", input, device="cuda")
    assert used <= {None, "reference (decoded weights)"}
    assert {tensor.device.type for tensor in model.state_dict().values()} == {home}
    assert model.cuda()[0].qplug_implementation in ("sm80", "sm90")
    assert relative_error(model(input.cuda()).cpu(), reference.cpu()) < 0.03


def test_a_plain_module_that_cuts_the_graph_gets_its_gradient(monkeypatch):
    class Opaque(PlainInt8):
        forward = torch.no_grad()(PlainInt8.forward)

    install_backend(monkeypatch, "opaque", quantize_layer=linear_only(Opaque))
    model, input = nn.Sequential(nn.Linear(8, 4)), torch.randn(3, 8, requires_grad=True)
    qplug.quantize(model, "opaque")
    model(input).mul_(2).sum().backward()
    torch.testing.assert_close(input.grad, 2 * model[0].decoded().sum(0).expand(3, 8))


@torch.no_grad()
def test_a_plain_module_still_compiles_whole(monkeypatch):
    install_backend(monkeypatch, "plain", quantize_layer=linear_only(PlainInt8))
    model, input = tiny_models.mlp(), torch.randn(3, 64)
    qplug.quantize(model, "plain")
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(input), model(input))


@pytest.mark.parametrize("globs", ["*.0", "1.0+1.1", "2", "1.1+misspelled"])
def test_a_recipe_line_spares_what_exclude_does(globs):
    import peft

    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2)))
    model.append(model[0][1])
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["1.0"]), model)
    excluded = qplug.quantize(copy.deepcopy(model), f"dense:exclude={globs}")
    spared = qplug.quantize(model, Recipe({"*": "dense", globs: "baseline"}))
    assert 0 < len(spared.quantized) < 4
    assert (spared.quantized, spared.warnings) == (excluded.quantized, excluded.warnings)
