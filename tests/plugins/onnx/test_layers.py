"""Each kind of layer in ONNX Runtime, against its own in torch. One trace serves most of the tests."""

import json
import shutil
import subprocess
import sys

import onnx
import pytest
import torch
from onnx_graphs import exported, opened
from tiny_models import relative_error
from torch import nn

import qplug
from qplug.variants.recipe import Recipe
from qplug_onnx import int8, writing
from qplug_onnx.description import layer_bytes

# The features of each layer, of which 100 fill neither a block of the rotation nor a group.
ROUNDING = {"dense": 128, "dense:smooth=false": 100, "dense:rotate=false": 100, "sparse": 128}
WEIGHT_ONLY = {
    **dict.fromkeys(
        ["int2", "int2:zero_point=true", "int3", "int4", "int6:scales=bf16", "q3_k", "q6_k"], 256
    ),
    **dict.fromkeys(["int4:zero_point=true", "int5:zero_point=true", "int8-weights:group=row"], 96),
    **dict.fromkeys(
        ["int4:group=32", "int4:group=row:zero_point=true", "int2:group=32:zero_point=true"], 100
    ),
}
LINEAR = ROUNDING | WEIGHT_ONLY
TABLES = ["dense", "int4:zero_point=true", "int2", "int8-weights"]
CONVOLUTIONS = {
    "dense:rotate=false:smooth=false": {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2)},
    "dense:rotate=true": {"kernel_size": 3, "dilation": 2, "padding": "same"},
    "dense": {"kernel_size": 1, "bias": False},
    "sparse": {"kernel_size": 1, "stride": 2},
}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.ModuleList(nn.Linear(features, 48) for features in LINEAR.values())
        self.tables = nn.ModuleList(nn.Embedding(70, 96) for _ in TABLES)
        self.heads = nn.ModuleList(nn.Linear(96, 70, bias=False) for _ in TABLES)
        for table, head in zip(self.tables, self.heads, strict=True):
            head.weight = table.weight
        self.convolutions = nn.ModuleList(nn.Conv2d(72, 32, **each) for each in CONVOLUTIONS.values())
        self.norm, self.stem = nn.BatchNorm2d(32), nn.Conv2d(3, 32, 7, stride=2)
        for each in (self.norm.weight, self.norm.bias, self.norm.running_mean):
            nn.init.normal_(each)
        nn.init.uniform_(self.norm.running_var, 0.5, 2)

    def forward(self, rows, tokens, images):
        outputs = {
            name: layer(rows[..., : LINEAR[name]]) for name, layer in zip(LINEAR, self.linear, strict=True)
        }
        for name, table, head in zip(TABLES, self.tables, self.heads, strict=True):
            outputs |= {f"table {name}": table(tokens), f"head {name}": head(rows[..., :96])}
        for name, layer in zip(CONVOLUTIONS, self.convolutions, strict=True):
            outputs[f"convolution {name}"] = self.norm(layer(images))
        outputs["vector"] = self.linear[0](rows[0, 0, :128])
        return outputs | {"stem": self.stem(images[:, :3])}


def inputs(batch=3, length=5, size=(11, 14)):
    return {
        "rows": torch.randn(batch, length, 256),
        "tokens": torch.randint(70, (batch, length)),
        "images": torch.randn(batch, 72, *size),
    }


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = Layers().eval().requires_grad_(False)
    lines = {f"linear.{index}": each for index, each in enumerate(LINEAR)}
    lines |= {f"tables.{index}": f"{each}:embeddings=same" for index, each in enumerate(TABLES)}
    lines |= {f"convolutions.{index}": each for index, each in enumerate(CONVOLUTIONS)}
    summary = qplug.quantize(
        model,
        Recipe({name: f"{each}:protect=false" for name, each in (lines | {"stem": "dense:min_k=1"}).items()}),
        calibration=[inputs(8, 40)],
    )
    assert len(summary.quantized) == len(lines) + 1
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    exported(model, folder, inputs(2, 4, (9, 10)))
    return folder


@pytest.fixture(scope="module")
def run(folder):
    return opened(folder)


@pytest.mark.parametrize(
    "name", [*WEIGHT_ONLY, *(f"table {each}" for each in TABLES), *(f"head {each}" for each in TABLES[1:])]
)
def test_float_inputs_meet_the_saved_weights(model, run, name):
    call, kind = inputs(), name.partition(" ")[0]
    if kind in ("table", "head"):
        weight = model.tables[TABLES.index(name.partition(" ")[2])].rows.dequantize()
        expected = weight[call["tokens"]] if kind == "table" else call["rows"][..., :96] @ weight.T
    else:
        layer = model.linear[list(LINEAR).index(name)]
        expected = call["rows"][..., : LINEAR[name]] @ layer.dequantize().T + layer.bias
    assert relative_error(run(**call)[name], expected) < 1e-6


@pytest.mark.parametrize("name", [*ROUNDING, "head dense", "vector"])
def test_tokens_are_rounded_as_in_torch(model, run, name):
    call = inputs()
    call["rows"][0, 1] = 0
    call["rows"][1, 2] *= 1000
    ours, theirs = run(**call)[name], model(**call)[name]
    # Rounding a token's input anew would cost 0.5%, and moving a single code 0.1%.
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-9)
    assert errors.median() < 1e-6
    assert errors.max() < 3e-3


def decoded(model, index, images):
    layer = model.convolutions[index]
    return model.norm(layer._conv_forward(images, layer.dequantize(), layer.bias))


@pytest.mark.parametrize(("index", "name"), list(enumerate(CONVOLUTIONS)))
def test_a_convolution_loses_only_the_rounding_of_its_input(model, run, index, name):
    call = inputs()
    assert relative_error(run(**call)[f"convolution {name}"], decoded(model, index, call["images"])) < 0.012


def test_a_convolution_is_exact_on_inputs_that_need_no_rounding(model, run):
    call = inputs() | {"images": torch.randint(-100, 156, (3, 72, 11, 14)).float()}
    outputs = run(**call)
    assert (
        relative_error(outputs[f"convolution {next(iter(CONVOLUTIONS))}"], decoded(model, 0, call["images"]))
        < 1e-6
    )
    stem = model.stem._conv_forward(call["images"][:, :3], model.stem.dequantize(), model.stem.bias)
    assert relative_error(outputs["stem"], stem) < 1e-6


def test_a_result_does_not_depend_on_the_rest_of_the_batch(run):
    call = inputs()
    call["rows"][1:] *= 100
    call["images"][1:] *= 100
    together, alone = run(**call), run(**{name: each[:1] for name, each in call.items()})
    del alone["vector"]
    for name, output in alone.items():
        assert relative_error(together[name][:1], output) < 1e-6, name


def test_the_file_holds_each_weight_once_and_nothing_of_the_machine(model, folder):
    path = folder / "onnx/model.onnx"
    onnx.checker.check_model(path)
    layers = [each for each in model.modules() if hasattr(each, "export_codes")]
    counted = sum(layer_bytes(each.export_codes()) for each in layers)
    assert 0.6 * counted < path.stat().st_size < counted
    assert b"test_layers" not in path.read_bytes()


class Saturating(nn.Module):
    """Every code is the largest, so any two products overflow 16 bits."""

    def __init__(self):
        super().__init__()
        self.linear, self.convolution = nn.Linear(64, 32, bias=False), nn.Conv2d(64, 32, 1, bias=False)
        for each in self.parameters():
            nn.init.ones_(each)

    def forward(self, images):
        return {"linear": self.linear(images.movedim(1, 3)), "convolution": self.convolution(images)}


def saturating(folder):
    model = Saturating()
    qplug.quantize(model, "dense:rotate=false:protect=false")
    return exported(model, folder, torch.ones(2, 64, 3, 4))


def test_unsigned_weights_and_external_data_give_the_same_sums(tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "_has_exact_sums", lambda op: op.value(False))
    monkeypatch.setattr(writing, "MAX_INLINE_BYTES", 0)
    for output in saturating(tmp_path)(images=torch.ones(2, 64, 3, 4)).values():
        torch.testing.assert_close(output, torch.full_like(output, 64))
    assert (tmp_path / "onnx/model.onnx_data").stat().st_size >= 64 * 32


WITHOUT_VNNI = """
import json, sys, numpy, onnxruntime
ones = {"images": numpy.ones((2, 64, 3, 4), "float32")}
sessions = map(onnxruntime.InferenceSession, sys.argv[1:])
print(json.dumps([float(output.mean()) for each in sessions for output in each.run(None, ones)]))
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("valgrind"), reason="valgrind stands in for a processor without VNNI")
def test_sums_are_exact_without_vnni(tmp_path, monkeypatch):
    saturating(tmp_path / "ours")
    monkeypatch.setattr(int8, "_has_exact_sums", lambda op: op.value(True))
    saturating(tmp_path / "signed")
    graphs = [tmp_path / each / "onnx/model.onnx" for each in ("ours", "signed")]
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", WITHOUT_VNNI, *graphs]
    means = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert means[:2] == pytest.approx([64, 64])
    assert max(means[2:]) < 40, "signed weights did not saturate, so this tested nothing"
