"""Models that were pickled whole open in later releases. Never rewrite a file in checkpoints/pickles."""

import copy
import io
import os
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pickled_models
import pytest
import torch
from torch import nn

import qplug
from qplug.layers import pickles
from qplug.layers.label import compressed_layers, label_of, set_label
from qplug.layers.loader import Loader

ROOT = Path(__file__).parents[2] / "checkpoints" / "pickles"
FILES = {f"{path.parent.name}/{path.stem}": path for path in sorted(ROOT.glob("*/*.pt"))}
pytestmark = pytest.mark.filterwarnings("ignore:qplug.graphed runs this model eagerly")


def load(name):
    if "bnb" in name:
        pytest.importorskip("bitsandbytes")
    return torch.load(FILES[name], weights_only=False)


def assert_as_recorded(model, x, expected):
    output, twin = model(x), copy.deepcopy(model)
    if int8 := [layer for _, layer, label in compressed_layers(twin) if label.backend in ("dense", "sparse")]:
        # The files hold what earlier releases gave without VNNI, where they dropped a bit of each weight.
        assert (output - expected).norm() <= 0.03 * expected.norm()
        for layer in int8:
            layer.kernel = "reference"
            layer.reset_runner()
        expected = twin(x)
    assert (output - expected).norm() <= 2e-3 * expected.norm()


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def qplug_names_in(value):
    operations = pickletools.genops(pickle.dumps(value, protocol=2))
    return {name for code, name, _ in operations if code.name == "GLOBAL" and name.startswith("qplug")}


@pytest.fixture
def model():
    layers = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    qplug.quantize(layers, "dense:protect=false")
    return layers


@pytest.mark.parametrize("name", FILES)
@torch.no_grad()
def test_a_stored_pickle_gives_its_output_and_can_be_pickled_again(name):
    model, x, expected = load(name)
    assert_as_recorded(model, x, expected)
    again = through_a_file(model)
    assert torch.equal(again(x), model(x))
    assert [(type(each), label_of(each)) for each in again.modules()] == [
        (type(each), label_of(each)) for each in model.modules()
    ]


@pytest.mark.parametrize("case", [case for case in pickled_models.CASES if case != "graphed"])
def test_a_new_pickle_names_only_the_stable_functions(case):
    model, _, _ = load(f"release-2/{case}")
    for _, layer, label in compressed_layers(model):
        set_label(layer, label)
    assert qplug_names_in(model) <= {
        "qplug.layers.pickles rebuild_layer",
        "qplug.layers.pickles new_mixed_module",
    }


# torch is imported once. Each file then opens in a fork, which has not imported qplug.
_OPEN_EACH = """
import os, sys, torch
for path in sys.argv[1:]:
    if not os.fork():
        assert "qplug" not in sys.modules
        model, x, expected = torch.load(path, weights_only=False)
        print(path, bool((model(x) - expected).norm() < 0.03 * expected.norm()), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.extended
def test_pickles_open_in_a_process_that_has_not_imported_qplug(tmp_path):
    cases = ("dense", "int4", "stranger", "experts", "table", "traced", "unet", "graphed")
    paths = [str(path) for path in FILES.values() if path.stem in cases]
    for case in ("dense", "stranger", "experts", "traced"):
        paths.append(str(tmp_path / f"{case}.pt"))
        torch.save(load(f"release-2/{case}"), paths[-1])
    environment = os.environ | {"PYTHONPATH": str(Path(pickled_models.__file__).parent)}
    command = [sys.executable, "-c", _OPEN_EACH, *paths]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == [f"{path} True" for path in paths], done.stderr


def test_shared_layers_and_what_hangs_on_them_survive(model):
    model.append(model[0])
    model[1].bias = model[0].bias.requires_grad_()
    model[0].note, model[0].itself, model[0].kernel = torch.ones(2), [model[0]], "reference"
    model[1].register_forward_hook(pickled_models.double)
    assert qplug_names_in(model.eval()) == {"qplug.layers.pickles rebuild_layer"}
    x = torch.randn(2, 32)
    for twin in (through_a_file(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert twin[0] is twin[2] is twin[0].itself[0]
        assert twin[0].bias is twin[1].bias
        assert (twin[0].bias.requires_grad, twin[0].training, twin[0].kernel) == (True, False, "reference")
        assert twin[0].note.tolist() == [1, 1]
        assert torch.equal(twin(x), model(x))


def test_a_tied_table_stays_tied_and_a_cast_stays():
    twin = through_a_file(load("release-2/table")[0].bfloat16())
    assert twin.table.rows is twin.head
    assert twin.head.weight.dtype == torch.bfloat16


def test_copies_do_not_ask_the_backend(model, monkeypatch):
    calls = []
    monkeypatch.setattr(Loader, "build", lambda *args: calls.append(args))
    deep, shallow = copy.deepcopy(model[0]), copy.copy(model[0])
    assert not calls
    assert shallow.scale is model[0].scale
    assert deep.scale.data_ptr() != model[0].scale.data_ptr()


@pytest.mark.parametrize("obstacle", ["no label", "no hook", "no backend", "a buffer", "an unsaved buffer"])
def test_a_layer_that_its_backend_cannot_rebuild_pickles_by_its_class(model, obstacle, monkeypatch):
    layer, x = model[0], torch.randn(2, 32)
    if obstacle == "no label":
        del layer._qplug_origin
    elif obstacle == "no hook":
        monkeypatch.setattr("qplug.registry.Plugin.implements", lambda *_: False)
    elif obstacle == "no backend":
        layer._qplug_origin["backend"] = "uninstalled"
    else:
        layer.register_buffer("mine", torch.ones(1), persistent=obstacle == "a buffer")
    assert qplug_names_in(layer) == {f"{type(layer).__module__} {type(layer).__name__}"}
    twin = through_a_file(layer)
    assert torch.equal(twin(x), layer(x))
    assert twin._buffers.keys() == layer._buffers.keys()


def test_a_missing_fusion_is_named():
    with pytest.raises(qplug.CheckpointError, match="needs the fusion 'gone'"):
        pickles.new_mixed_module("gone", nn.ReLU)
