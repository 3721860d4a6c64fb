from pathlib import Path

import coremltools as ct
import numpy as np
import pytest
import torch
from coreml_framework import export, figures, interpret, lookups, reload
from coreml_models import Applied, mixer_workload
from coremltools.optimize import coreml as optimize
from torch import nn
from torch.nn import functional

import qplug
from qplug_coreml.kmeans import cluster
from qplug_coreml.package import Package


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    folder, workload = tmp_path_factory.mktemp("run"), mixer_workload()
    return lambda **options: export(workload, folder, **options)


@pytest.mark.parametrize("group_size", [None, 16])
@pytest.mark.parametrize("nbits", [1, 2, 3, 4, 6, 8])
def test_coremltools_reads_the_tables_that_qplug_decodes(variant, nbits, group_size):
    row = variant(nbits=nbits, group_size=group_size)
    found = lookups(row.path)
    assert len(found) == row.quantized >= 4
    package = Package(Path(row.path))
    for op in found:
        decoded = op.materialized_val_inference()
        assert op.lut.shape[-2:] == (2**nbits, 1)
        assert op.indices.dtype.get_bitwidth() == nbits
        # NumPy's AVX-512 sort misplaces FP16 values.
        assert len(np.unique(decoded.astype(np.float32))) <= op.lut.val.size
        assert np.array_equal(decoded, package.read(op.outputs[0].name))


def test_groups_are_of_output_channels_and_an_odd_count_gets_one_table(variant):
    row = variant(nbits=4, group_size=16)
    groups = {op.indices.shape: op.lut.shape[:-2] for op in lookups(row.path)}
    assert groups == {
        (50, 64): (1, 1),
        (32, 64, 3): (2, 1, 1),
        (96, 32): (6, 1),
        (48, 96): (3, 1),
        (48, 64): (1, 4),
    }
    assert row.warnings[:-1] == (
        "1 of the weights have one table, as group_size does not divide their channels",
    )


@pytest.mark.parametrize(("nbits", "group_size"), [(3, None), (8, None), (4, 16)])
def test_the_package_is_what_coremltools_writes_from_the_same_tables(variant, nbits, group_size):
    def find_table(weights):
        table, indices = cluster(weights, 2**nbits)
        return table, indices.ravel()

    def stored(op):
        return op.indices.sym_type, op.lut.sym_type, op.indices.val.tobytes(), op.lut.val.tobytes()

    ours = variant(nbits=nbits, group_size=group_size)
    grouping = {"granularity": "per_grouped_channel", "group_size": group_size} if group_size else {}
    config = optimize.OpPalettizerConfig(mode="custom", lut_function=find_table, **grouping)
    names = [op.outputs[0].name for op in lookups(ours.path) if not group_size or op.indices.shape[0] != 50]
    theirs = optimize.palettize_weights(
        ct.models.MLModel(variant().path, skip_model_load=True),
        optimize.OptimizationConfig(op_name_configs=dict.fromkeys(names, config)),
    )
    assert [stored(op) for op in lookups(theirs.package_path)] == [
        stored(op) for op in lookups(ours.path) if op.outputs[0].name in names
    ]
    their_lookup = Package(Path(theirs.package_path)).operations[f"{names[0]}_palettized"]
    our_lookup = Package(Path(ours.path)).operations[names[0]]
    assert set(our_lookup.attributes) == set(their_lookup.attributes)
    for key, argument in their_lookup.inputs.items():
        value = our_lookup.inputs[key].arguments[0].value
        assert value.type == argument.arguments[0].value.type


def test_all_but_the_weights_keep_their_bytes(variant):
    def constants(row):
        found = (op.outputs[0] for op in reload(row.path).operations if op.op_type == "const")
        return {var.name: np.asarray(var.val) for var in found}

    row = variant(nbits=2)
    before, after = constants(variant()), constants(row)
    weights = {op.outputs[0].name for op in lookups(row.path)}
    assert sum(before[name].shape == (64, 64) for name in before.keys() - weights) == 3
    for name in before.keys() - weights:
        assert (after[name].dtype, after[name].tobytes()) == (before[name].dtype, before[name].tobytes())
    assert row.skipped == {"fewer than 2048 values": 1, "a buffer, or computed from parameters": 1}


def test_size_and_psnr_fall_with_the_bits(variant):
    rows = [variant(nbits=nbits) for nbits in (None, 8, 6, 4, 3, 2, 1)]
    for name in ("disk_bytes", "disk_ratio", "psnr_db"):
        values = [figures(row)[name] for row in rows]
        assert values == sorted(set(values), reverse=True)
    assert (figures(rows[0])["disk_ratio"], figures(rows[0])["psnr_db"]) == (1, 100)
    files = [file for file in Path(rows[3].path).rglob("*") if file.is_file()]
    assert figures(rows[3])["disk_bytes"] == sum(len(file.read_bytes()) for file in files)


def test_no_time_is_given_without_core_ml_and_quality_is_marked(variant):
    row = variant(nbits=4)
    assert row.implementation == "simulated in torch"
    assert row.absent == dict.fromkeys(
        ["load_s", "latency_ms", "latency_min_ms"], "Core ML runs only on macOS"
    )
    assert {m.name for m in row.metrics if m.simulated} == {"psnr_db", "rel_error", "nonfinite"}
    assert {m.name for m in row.metrics if not m.simulated} == {
        "coverage",
        "disk_bytes",
        "disk_ratio",
        "quantize_s",
    }


def test_without_repeats_only_the_package_is_written(variant):
    assert set(figures(variant(nbits=4, repeats=0))) == {"coverage", "disk_bytes", "disk_ratio", "quantize_s"}


def test_tables_that_save_nothing_are_not_written(variant):
    assert "tables would outweigh" in variant(nbits=8, group_size=1).reason


def linear_workload(function, **parts):
    return qplug.Workload(Applied(function, **parts), (torch.randn(2, 64),))


@pytest.mark.parametrize(
    ("function", "scale", "reason"),
    [
        (lambda self, x: functional.linear(x, self.w) @ self.w, 1, "used in two layouts"),
        (lambda self, x: functional.linear(x, self.w) + self.w.mean(0), 1, "computed from parameters"),
        (lambda self, x: functional.linear(x, self.w), 1e5, "too large for FP16"),
    ],
)
def test_a_weight_that_cannot_be_swapped_is_skipped(function, scale, reason, tmp_path):
    workload = linear_workload(function, w=nn.Parameter(torch.randn(64, 64) * scale))
    skip = export(workload, tmp_path, nbits=4)
    assert reason in skip.reason
    assert not list(tmp_path.glob("*/model.mlpackage"))


def test_equal_parameters_that_the_converter_merges_are_all_decoded(tmp_path):
    weight = torch.randn(64, 64) / 8
    workload = linear_workload(
        lambda self, x: functional.linear(functional.linear(x, self.a).relu(), self.b),
        a=nn.Parameter(weight),
        b=nn.Parameter(weight.clone()),
    )
    rows = export(workload, tmp_path, nbits=2), export(workload, tmp_path)
    outputs = (torch.tensor(interpret(r.path, {"input_0": workload.args[0].numpy()})["output"]) for r in rows)
    expected = {metric.name: metric.value for metric in qplug.output_metrics(*outputs)}
    assert rows[0].quantized == 1
    assert figures(rows[0])["psnr_db"] == pytest.approx(expected["psnr_db"], abs=0.01)


def test_a_non_finite_weight_is_refused_by_name(tmp_path):
    workload = linear_workload(lambda self, x: self.head(x), head=nn.Linear(64, 64))
    workload.model.head.weight.data[3, 5] = torch.nan
    with pytest.raises(qplug.QplugError, match=r"head\.weight holds NaN"):
        export(workload, tmp_path, nbits=4)
    assert not list(tmp_path.glob("tmp*/*"))
