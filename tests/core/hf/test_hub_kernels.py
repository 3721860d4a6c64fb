"""A model with kernels from the hub is compressed, fused and replayed like any other."""

import copy
import json
from types import MethodType

import pytest
import torch
import transformers
from block_models import build, fuse_on_the_cpu, output, programs
from language_models import decode_with_references, language_model, prompts
from replaying import Replaying

import qplug
from qplug.graphs.generation import DECODE_LOOP, REPLAYED_STEPS
from qplug.layers.hub_kernels import has_hub_kernel
from qplug.tune.effects import estimate_effects
from qplug.tune.sensitivity import find_sensitivities
from qplug_fusion.language.decoder import LanguageDecoder
from qplug_fusion.language.families import mixtral
from qplug_fusion.language.family import Family
from qplug_kernels.experts import runner
from qplug_kernels.experts.gates import gate_of
from qplug_kernels.experts.reference import ReferenceExperts

if not transformers.utils.is_kernels_available():
    pytest.skip("needs the library `kernels`, as a newer transformers brings it", allow_module_level=True)

import kernels

pytestmark = pytest.mark.filterwarnings("ignore:qplug.graphed used", "ignore:.*no smaller")

# These fill an empty tensor where torch cannot see it, and have no gradient, as a kernel from the hub may.
SOURCE = """
import types

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

calls = []


def launch(x, function):
    calls.append(function)
    x.data_ptr()
    result = torch.empty_like(x)
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
        return result.copy_(function(x.float()))


class Norm(nn.Module):
    def forward(self, hidden_states):
        weight, epsilon = self.weight, self.variance_epsilon
        return launch(hidden_states, lambda x: torch.rms_norm(x, weight.shape, weight.float(), epsilon))


class Silu(nn.Module):
    def forward(self, input):
        return launch(input, nn.functional.silu)


class Gelu(nn.Module):
    def forward(self, input):
        return launch(input, nn.functional.gelu)


class Rotary(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        def turn(x):
            first, second = x.chunk(2, -1)
            return x * cos.unsqueeze(1) + torch.cat([-second, first], -1) * sin.unsqueeze(1)

        return launch(q, turn), launch(k, turn)


layers = types.SimpleNamespace(Norm=Norm, Silu=Silu, Gelu=Gelu, Rotary=Rotary)
"""
LAYERS = {"RMSNorm": "Norm", "SiLU": "Silu", "GeLU": "Gelu", "rotary_pos_emb": "Rotary"}
on_each_device = pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float32), pytest.param("cuda", torch.float16, marks=pytest.mark.gpu)]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernel")
    (path / "__init__.py").write_text(SOURCE)
    metadata = {"id": "_imitation_0", "name": "imitation", "version": 1, "license": "MIT"}
    metadata |= {"python-depends": [], "backend": {"type": "cpu"}}
    (path / "metadata.json").write_text(json.dumps(metadata))
    return path


@pytest.fixture
def calls(folder):
    noted = kernels.get_local_kernel(folder).calls
    noted.clear()
    return noted


def with_kernels(model, folder):
    model, device = copy.deepcopy(model), model.device.type
    mapping = {
        name: {device: kernels.LocalLayerRepository(folder, layer_name=layer)}
        for name, layer in LAYERS.items()
    }
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device=device)
    assert any(map(has_hub_kernel, model.modules()))
    return model


def test_a_patch_over_such_a_kernel_still_counts(folder):
    norm = with_kernels(language_model("llama"), folder).model.norm
    assert not qplug.is_intercepted(norm)
    norm.forward = MethodType(lambda self, x: 2 * x, norm)
    assert qplug.is_intercepted(norm)


@on_each_device
@pytest.mark.parametrize(("family", "path"), [("llama", DECODE_LOOP), ("SmolLM3", REPLAYED_STEPS)])
def test_generation_takes_its_quickest_path(folder, calls, monkeypatch, family, path, device, dtype):
    if device == "cpu":
        decode_with_references(monkeypatch) if path == DECODE_LOOP else Replaying(monkeypatch)
    model, counts = language_model(family, device, dtype), []
    theirs, ours = qplug.graphed(model), qplug.graphed(with_kernels(model, folder))
    arguments = prompts(3, 10, device=device) | {"return_dict_in_generate": True, "output_logits": True}
    expected, actual = (each.generate(**arguments, max_new_tokens=2) for each in (theirs, ours))
    assert (ours.generate.implementation, ours.generate.reason) == (path, theirs.generate.reason)
    limit = 1e-4 if device == "cpu" else 0.02
    torch.testing.assert_close(actual.logits, expected.logits, atol=limit, rtol=0)
    for length in (2, 6):
        calls.clear()
        ours.generate(**arguments, max_new_tokens=length)
        counts.append(len(calls))
    assert counts[0] == counts[1]


def test_the_experts_gate_is_tried_on_their_own_code(folder, calls, monkeypatch):
    """The trial is on the CPU, where a GPU's kernel would raise, and the gate would then stay unfused."""
    model, gates = with_kernels(language_model("mixtral"), folder), []
    qplug.quantize(model, "int4")
    experts = model.model.layers[0].mlp.experts
    assert has_hub_kernel(experts.act_fn)

    def try_gate(widening, narrowing, activate, dtype):
        gates.append(gate_of(activate, 64))
        return ReferenceExperts(widening, narrowing, activate, dtype)

    def offer(layer, pairs, activate, dtype):
        gates.append(gate_of(activate, 64))

    monkeypatch.setattr(type(experts.expert(0).gate_up_proj), "experts_runner", offer)
    assert experts.grouped_runner(model.dtype) is experts.grouped_runner(model.dtype)
    assert gates == ["silu"] and not calls

    decode_with_references(monkeypatch)
    monkeypatch.setattr(runner, "GroupedExperts", try_gate)
    model = with_kernels(language_model("mixtral"), folder)
    family = Family(type(model).__module__, mixtral.describe)
    assert isinstance(family.qplug_build_decoder(model, lambda step: step), LanguageDecoder)
    assert gates == ["silu"] * 3 and not calls


@pytest.mark.parametrize("variant", ["int4", "dense:kernel=reference", "int4:method=nearest:recover=3"])
def test_compressing_gives_the_same_codes_and_leaves_the_kernels_in_place(folder, calls, variant):
    model, batches = language_model("llama"), [prompts(24) for _ in range(8)]
    other = with_kernels(model, folder)
    for each in (model, other):
        torch.manual_seed(0)
        qplug.quantize(each, variant, batches)
    assert not calls
    torch.testing.assert_close(other.state_dict(), model.state_dict(), atol=0, rtol=0)
    other(**batches[0])
    # Each of two blocks has two norms, an activation and two rotations, and one more norm follows.
    assert len(calls) == 11


def test_tuning_finds_the_same_gradients(folder):
    model, batches, name = language_model("llama"), [prompts(24)], "model.layers.0.mlp.gate_proj"
    qplug.quantize(holder := torch.nn.Sequential(copy.deepcopy(model.get_submodule(name))), "int4")
    both = model, with_kernels(model, folder)
    effects = [estimate_effects(each, {name: holder[0]}, batches, "kl")[name] for each in both]
    assert effects[1] == pytest.approx(effects[0], rel=1e-4)
    found = [find_sensitivities(each, [name], batches, "kl", lambda *_: None)[name][0] for each in both]
    torch.testing.assert_close(vars(found[1]), vars(found[0]), atol=0, rtol=1e-4)


@on_each_device
def test_blocks_are_fused(folder, calls, monkeypatch, device, dtype):
    if device == "cpu":
        fuse_on_the_cpu(monkeypatch)
    model, call = build("bert", device, dtype)
    other = with_kernels(model, folder)
    for each in (model, other):
        qplug.quantize(each, "dense:kernel=reference" if device == "cpu" else "dense", [call])
    for _ in range(2):
        assert torch.equal(output(other, call), output(model, call))
    assert all(programs(other)) and len(programs(other)) == len(programs(model)) > 0
    assert not calls and any(map(has_hub_kernel, other.modules()))


def test_an_onnx_export_traces_the_models_own_code(folder, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, call = build("bert")
    call["token_type_ids"] = torch.zeros_like(call["input_ids"])
    qplug.quantize(model := with_kernels(model, folder), "float")
    qplug.export(model, tmp_path / "out", "onnx", companions={"example_inputs": call})
    session = onnxruntime.InferenceSession(tmp_path / "out" / "onnx" / "model.onnx")
    exported = session.run(None, {each.name: call[each.name].numpy() for each in session.get_inputs()})[0]
    torch.testing.assert_close(torch.from_numpy(exported), output(model, call), atol=1e-4, rtol=0)
