import copy

import torch
from fake_backends import install_backend

from qplug.bench.grid import Grid, GridCell
from qplug.bench.layers import BenchLayer, random_linear
from qplug.bench.measure_grid import measure_grid


def exact_layer(layer, variant, device, dtype, seed):
    return BenchLayer(random_linear(layer["k"], 16, device, dtype, seed), exact=True, case={"n": 16})


def run(monkeypatch, variant, *cells):
    monkeypatch.setattr("qplug.bench.layers.make_linear", exact_layer)
    grid = Grid("linear", "qplug.bench.layers:make_linear", cells)
    results = measure_grid(grid, variant, torch.device("cpu"), torch.float32, seed=0, repeats=2)
    return [result for _, result in results if result.variant == variant]


def cell(k, rows, **options):
    return GridCell({"k": k}, {"k": k}, (rows,), options)


def test_a_layer_serves_all_its_rows_and_a_fault_costs_one_cell(monkeypatch):
    sizes = []

    def quantize_layer(layer):
        sizes.append(layer.in_features)
        assert layer.in_features != 24
        return copy.deepcopy(layer)

    install_backend(monkeypatch, "copy", quantize_layer=quantize_layer)
    cells = [cell(8, 1), cell(8, 1 << 50), cell(8, 2), cell(24, 1), cell(32, 1, copy="min_k=64"), cell(32, 1)]
    results = run(monkeypatch, "copy", *cells)
    assert [result.status for result in results] == ["ok", "skipped", "ok", "failed", "skipped", "ok"]
    assert (results[1].reason, results[1].case) == ("the case does not fit in memory", {"k": 8, "n": 16})
    assert sizes == [8, 24, 32]


def test_a_wrong_result_on_the_same_weights_is_not_timed(monkeypatch):
    (result,) = run(monkeypatch, "sparse:kernel=reference", cell(64, 4))
    assert result.status == "failed"
    assert result.metrics["rel_error"].value > 0.1
    assert "latency_ms" not in result.metrics
