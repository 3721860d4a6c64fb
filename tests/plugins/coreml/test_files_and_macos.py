"""The macOS path runs here down to Core ML's native binding, which is a double. It has not run on a Mac."""

import gc
import json
import shutil
import statistics
import sys
import weakref
from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
import torch
from coreml_framework import export, figures, pretend_macos
from coreml_models import Applied, mixer_workload
from coremltools.proto import FeatureTypes_pb2, Model_pb2
from PIL import Image
from torch import nn

import qplug
from qplug.variants.resolve import resolve_variant
from qplug_coreml import native
from qplug_coreml.declared import Declaration, Input, make_inputs, read_declaration
from qplug_coreml.package import program_file


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """Rows from a run without Core ML, by their bits."""
    folder = tmp_path_factory.mktemp("run")
    return {nbits: export(mixer_workload(), folder, nbits=nbits) for nbits in (None, 4)}


@pytest.fixture
def converted(packages, tmp_path):
    """A run that has its conversion already, and no outputs yet."""
    scratch = Path(packages[None].path).parents[1] / "scratch"
    shutil.copytree(scratch, tmp_path / "scratch", ignore=shutil.ignore_patterns("*.npz"))
    return tmp_path


def compiled_copy(package, folder):
    compiled = folder / "copy.mlmodelc"
    shutil.copytree(package, compiled / "source.mlpackage")
    (compiled / "model.mil").write_text("program(1.3)\n{\n func main<ios18>(tensor<int32, [1, 64]> tokens) {")
    return compiled


@pytest.mark.parametrize("units", ["all", "cpu_only", "cpu_and_gpu", "cpu_and_ne"])
def test_on_macos_the_figures_come_from_core_ml(units, packages, converted, monkeypatch):
    loaded = pretend_macos(monkeypatch)
    monkeypatch.delattr("qplug_coreml.export.simulate")
    row = export(mixer_workload(), converted, repeats=5, nbits=4, compute_units=units)
    metrics = {metric.name: metric for metric in row.metrics}
    samples = metrics["latency_ms"].samples

    assert (row.implementation, row.absent) == (f"Core ML, {units}", {})
    assert [(model.compute_units, model.calls) for model in loaded] == [
        (units.upper(), 9),
        (units.upper(), 1),
    ]
    assert not any(metric.simulated for metric in row.metrics)
    assert len(samples) == 5
    assert metrics["latency_ms"].value == statistics.median(samples)
    assert metrics["latency_min_ms"].value == min(samples)
    assert metrics["load_s"].value > 0
    assert metrics["psnr_db"].value == pytest.approx(figures(packages[4])["psnr_db"], abs=0.1)


def test_the_reference_is_loaded_once(converted, monkeypatch):
    loaded = pretend_macos(monkeypatch)
    for nbits in (None, 8, 4):
        export(mixer_workload(), converted, nbits=nbits)
    assert len(loaded) == 3


def test_an_old_macos_simulates_and_says_why(converted, monkeypatch):
    pretend_macos(monkeypatch, "14.6")
    row = export(mixer_workload(), converted, nbits=4)
    assert row.implementation == "simulated in torch"
    assert "macOS 15 or later" in row.absent["latency_ms"]


def test_a_mac_without_the_native_binding_simulates_and_says_why(converted, monkeypatch):
    pretend_macos(monkeypatch)
    monkeypatch.setitem(sys.modules, "coremltools.libcoremlpython", None)
    row = export(mixer_workload(), converted, nbits=4)
    assert row.implementation == "simulated in torch"
    assert "install it from a wheel" in row.absent["latency_ms"]


def test_the_arrays_that_core_ml_was_given_are_never_freed(packages, monkeypatch):
    given = []

    def predict(self, inputs, state):
        given.extend(map(weakref.ref, inputs.values()))
        return {}

    pretend_macos(monkeypatch)
    monkeypatch.setattr("coremltools.models._compiled_model._MLModelProxy.predict", predict)
    # coremltools passes on an FP32 copy of the FP16 array.
    native.predict(Path(packages[4].path), {"a": np.ones(3, np.int32), "b": np.ones(3, np.float16)}, "all", 1)
    gc.collect()
    assert [array().dtype for array in given] == [np.int32, np.float32] * 5


def test_only_a_compiled_models_load_time_is_called_warm(packages, tmp_path, monkeypatch):
    pretend_macos(monkeypatch)
    assert export(None, tmp_path, path=packages[4].path).warnings == ()
    (warning,) = export(None, tmp_path, path=str(compiled_copy(packages[4].path, tmp_path))).warnings
    assert "load_s is warm" in warning


def test_without_core_ml_files_give_sizes_alone_and_are_not_touched(packages, tmp_path):
    def stamps():
        return {file: file.stat().st_mtime_ns for file in Path(packages[4].path).rglob("*")}

    before = stamps()
    first, second = (export(None, tmp_path, path=packages[nbits].path) for nbits in (4, None))
    size = figures(packages[4])["disk_bytes"]
    assert figures(first) == {"disk_bytes": size, "disk_ratio": 1}
    assert figures(second)["disk_ratio"] == figures(second)["disk_bytes"] / size
    assert set(second.absent) == {"load_s", "latency_ms", "latency_min_ms", "psnr_db"}
    assert stamps() == before


def test_a_file_cannot_be_the_product_of_quantize(packages, tmp_path):
    with pytest.raises(qplug.UsageError, match="only measures"):
        export(None, tmp_path, repeats=0, path=packages[4].path)


def test_on_macos_files_are_compared_with_the_first(packages, tmp_path, monkeypatch):
    pretend_macos(monkeypatch)
    files = packages[None].path, packages[4].path, str(compiled_copy(packages[4].path, tmp_path))
    first, package, compiled = (figures(export(None, tmp_path, path=file)) for file in files)
    assert first["psnr_db"] == 100
    assert 15 < package["psnr_db"] == compiled["psnr_db"] < 50
    assert {"load_s", "latency_ms", "latency_min_ms"} <= compiled.keys()


def test_beside_a_conversion_a_file_is_compared_with_that(packages, converted, monkeypatch):
    pretend_macos(monkeypatch)
    row = figures(export(None, converted, path=packages[4].path))
    assert row["disk_ratio"] == pytest.approx(figures(packages[4])["disk_ratio"], abs=0.01)
    assert row["psnr_db"] < 50


@pytest.mark.parametrize(("length", "reason"), [(32, "inputs differ"), (64, "outputs differ")])
def test_an_unlike_file_keeps_its_times(length, reason, packages, tmp_path, monkeypatch):
    pretend_macos(monkeypatch)
    model = Applied(lambda self, tokens: self.table(tokens), table=nn.Embedding(4, 4))
    export(qplug.Workload(model, kwargs={"tokens": torch.ones(1, length).long()}), tmp_path)
    row = export(None, tmp_path, path=packages[4].path)
    assert reason in row.absent["psnr_db"]
    assert "latency_ms" in figures(row)


def test_a_broken_first_file_is_not_silently_replaced_as_the_reference(packages, tmp_path, monkeypatch):
    pretend_macos(monkeypatch)
    broken = compiled_copy(packages[None].path, tmp_path)
    shutil.rmtree(broken / "source.mlpackage")
    with pytest.raises(RuntimeError, match="Unable to load"):
        export(None, tmp_path, path=str(broken))
    assert "Unable to load" in export(None, tmp_path, path=packages[4].path).absent["psnr_db"]


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("a.mlpackage", "Manifest.json", "no valid Manifest"),
        ("a.mlpackage", "Data/com.apple.CoreML/model.mlmodel", "missing or damaged"),
        ("a.mlmodelc", "metadata.json", "damaged"),
        ("a.mlmodelc", "model.mil", "damaged"),
        ("a.mlmodelc", "coremldata.bin", "declares no inputs"),
    ],
)
def test_a_damaged_file_is_named(name, file, message, packages, tmp_path):
    shutil.copytree(packages[4].path, tmp_path / name)
    (tmp_path / name / file).write_text("nonsense")
    with pytest.raises(qplug.QplugError, match=message):
        export(None, tmp_path, path=str(tmp_path / name))


def test_inputs_of_every_kind_pass_coremltools_own_checks(packages, tmp_path):
    spec = Model_pb2.Model()
    add = spec.description.input.add
    array_type, image_type = FeatureTypes_pb2.ArrayFeatureType, FeatureTypes_pb2.ImageFeatureType
    for space in ("RGB", "BGR", "GRAYSCALE", "GRAYSCALE_FLOAT16"):
        add(name=space, type={"imageType": image_type(width=5, height=3, colorSpace=space)})
    add(name="ranged", type={"multiArrayType": {"shapeRange": {"sizeRanges": [{"lowerBound": 2}, {}]}}})
    add(name="listed", type={"multiArrayType": {"enumeratedShapes": {"shapes": [{"shape": [7]}]}}})
    add(name="attention_mask", type={"multiArrayType": array_type(shape=[2, 4], dataType="INT32")})
    add(name="count", type={"int64Type": {}})
    add(name="hint", type={"stringType": {}, "isOptional": True})
    package = shutil.copytree(packages[4].path, tmp_path / "kinds.mlpackage")
    program_file(package).write_bytes(spec.SerializeToString())

    inputs = make_inputs(read_declaration(package), seed=0)
    ct.models.MLModel(str(package), skip_model_load=True)._verify_input_dict(inputs)
    assert inputs["GRAYSCALE"].size == (5, 3)
    assert (inputs["ranged"].shape, inputs["listed"].shape) == ((2, 1), (7,))
    assert (inputs["attention_mask"].dtype, inputs["attention_mask"].sum()) == (np.int32, 8)
    assert type(inputs["count"]) is int
    assert "hint" not in inputs
    assert np.array_equal(make_inputs(read_declaration(package), seed=0)["listed"], inputs["listed"])
    assert not np.array_equal(make_inputs(read_declaration(package), seed=1)["listed"], inputs["listed"])

    add(name="prompt", type={"stringType": {}})
    program_file(package).write_bytes(spec.SerializeToString())
    with pytest.raises(qplug.QplugError, match="'prompt' must be"):
        read_declaration(package)


def test_a_compiled_model_declares_its_inputs_in_either_file(tmp_path):
    compiled = tmp_path / "unet.mlmodelc"
    compiled.mkdir()
    arrays = (Input("sample", "float", (2, 4, 8, 8)), Input("step", "int", (2,)))
    (compiled / "model.mil").write_text(
        "func main<ios18>(state<tensor<fp16, [1, 8]>> cache, tensor<fp16, [2, 4, 8, 8]> sample, "
        "tensor<int32, [2]> step) {\n tensor<fp16, [3]> bias = const();"
    )
    assert read_declaration(compiled) == Declaration(arrays, stateful=True)

    schema = [
        {"name": "sample", "type": "MultiArray", "dataType": "Float16", "shape": "[2, 4, 8, 8]"},
        {"name": "step", "type": "MultiArray", "dataType": "Int32", "shape": "[2]", "isOptional": "0"},
        {"name": "photo", "type": "Image", "colorspace": "Grayscale", "width": "5", "height": "3"},
        {"name": "hint", "type": "String", "isOptional": "1"},
    ]
    (compiled / "metadata.json").write_text(json.dumps([{"inputSchema": schema, "stateSchema": []}]))
    assert read_declaration(compiled) == Declaration((*arrays, Input("photo", "L", (3, 5))), stateful=False)


@pytest.mark.parametrize(
    "choices",
    [
        '("RangeDims", {{"ids", [[1, 4], [1, 512]]}, {"mask", [[1, 4], [1, 512]]}})',
        '("EnumeratedShapes", {{"a1", {{"ids", [4, 64]}, {"mask", [4, 64]}}}})',
    ],
)
def test_a_flexible_compiled_model_without_metadata_takes_its_default_shapes(choices, tmp_path):
    compiled = tmp_path / "text.mlmodelc"
    compiled.mkdir()
    head = "func main<ios18>(tensor<int32, [?, ?]> ids, tensor<fp16, [?, ?]> mask, tensor<fp32, [3]> tone)"
    flexibility = (
        "[FlexibleShapeInformation = tuple<tuple<string, dict<string, tensor<int32, [?]>>>>"
        '((("DefaultShapes", {{"ids", [1, 16]}, {"mask", [1, 32]}}), ' + choices + "))]"
    )
    (compiled / "model.mil").write_text(f"{head} {flexibility} {{\n tensor<fp16, [3]> bias = const();")
    shapes = {declared.name: declared.shape for declared in read_declaration(compiled).inputs}
    assert shapes == {"ids": (1, 16), "mask": (1, 32), "tone": (3,)}

    (compiled / "model.mil").write_text(f"{head} {{")
    with pytest.raises(qplug.QplugError, match=r"'ids' must be .* with a default shape"):
        read_declaration(compiled)


def test_a_classifier_with_state_gives_its_numbers_and_not_its_label(tmp_path, monkeypatch):
    def predict(self, inputs, state):
        assert state == "fresh"
        return {"label": "cat", "odds": {"dog": 0.25, "cat": 0.75}, "map": Image.new("L", (2, 1), 9)}

    pretend_macos(monkeypatch)
    monkeypatch.setattr("coremltools.models._compiled_model._MLModelProxy.predict", predict)
    monkeypatch.setattr(
        "coremltools.models._compiled_model._MLModelProxy.newState", lambda _: "fresh", raising=False
    )
    compiled = tmp_path / "pets.mlmodelc"
    (compiled / "source.mlpackage").mkdir(parents=True)
    (compiled / "metadata.json").write_text(json.dumps([{"inputSchema": [], "stateSchema": [{}]}]))
    outputs = native.predict(compiled, {}, "all", repeats=0).outputs
    assert {name: array.tolist() for name, array in outputs.items()} == {
        "odds": [0.75, 0.25],
        "map": [[9, 9]],
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("nbits=5", "nbits cannot be '5'"),
        ("nbits=4:group_size=0", "1 or more"),
        ("group_size=16", "add nbits"),
        ("compute_units=cpu_and_ane", "cpu_and_ne"),
        ("path=absent.mlpackage", "no Core ML model at"),
        ("path=model.onnx", "must end in"),
        ("path=a.mlpackage:nbits=4", "as it is"),
    ],
)
def test_wrong_options_are_refused_before_any_work(options, message):
    with pytest.raises(qplug.UsageError, match=message):
        resolve_variant(f"coreml:{options}")


def test_plans_name_the_reference_and_files_need_no_model(packages):
    def plan(options):
        variant = resolve_variant(f"coreml:{options}")
        return variant.plugin.hook.qplug_plan_export(options=variant.options)

    assert plan("nbits=4:group_size=8") == qplug.ExportPlan("nbits=none")
    assert plan("nbits=4:compute_units=cpu_only") == qplug.ExportPlan("nbits=none:compute_units=cpu_only")
    assert plan(f"path={packages[4].path}/") == qplug.ExportPlan(needs_model=False)
