import gc
import weakref

import pytest
import tiny_models
import torch
from fake_backends import PlainInt8, install_backend, linear_only
from safetensors.torch import load_file, save_file
from tiny_models import relative_error
from torch import nn

import qplug
from qplug.compress.summary import QuantizeError
from qplug.variants.recipe import Recipe

pytestmark = pytest.mark.filterwarnings("ignore:no layer was quantized")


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
