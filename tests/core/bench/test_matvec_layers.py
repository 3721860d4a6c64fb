import pytest
import torch
from spqr_files import legacy_content, write_packed_file

from qplug import UsageError
from qplug.bench.measure_grid import measure_grid
from qplug.cli.bench_matvec import OUTLIERS, SHAPES, bench_matvec, matvec_grid, random_layers, stored_layers
from qplug_kernels.spqr.synthetic import random_packed


def rows_of(layers, variant):
    results = measure_grid(matvec_grid(layers, (1,)), variant, torch.device("cpu"), torch.float32, 0, 2)
    return [result for _, result in results if result.variant == variant]


def test_the_default_grid():
    cells = matvec_grid(random_layers(SHAPES, OUTLIERS), (1,)).cells
    assert [cell.case for cell in cells] == [
        {"k": k, "n": n, "outliers": 0.01} for k, n in ((4096, 4096), (4096, 11008), (11008, 4096))
    ]


def test_spqr_is_checked_against_its_own_weights_and_other_backends_compress_those():
    layers = random_layers("256x64", 0.01)
    csr, ptcsr, dense = (rows_of(layers, text)[0] for text in ("spqr", "spqr:layout=ptcsr", "dense"))
    assert csr.case == ptcsr.case == dense.case
    assert max(csr.metrics["rel_error"].value, ptcsr.metrics["rel_error"].value) < 1e-5
    assert 1e-3 < dense.metrics["rel_error"].value < 0.1
    assert 4.3 < csr.metrics["bits_per_weight"].value < ptcsr.metrics["bits_per_weight"].value


def test_every_layer_of_a_folder_gets_a_row_and_a_damaged_one_costs_only_its_own(tmp_path):
    packed = random_packed(32, 48, 0.05)
    for layout in ("csr", "ptcsr"):
        for name in ("10/mlp.up_proj", "2/mlp.up_proj", "2/self_attn.q_proj"):
            write_packed_file(tmp_path / layout / name, packed.with_layout(layout))
    torch.save(legacy_content(packed), tmp_path / "csr/10/mlp.up_proj")
    (tmp_path / "ptcsr/2/self_attn.q_proj").write_text("cut short")
    layers = stored_layers(tmp_path / "csr", tmp_path / "ptcsr")
    csr, ptcsr = rows_of(layers, "spqr"), rows_of(layers, "spqr:layout=ptcsr")

    shape = {"k": 48, "n": 32, "outliers": packed.outlier_count() / (32 * 48)}
    names = [(2, "mlp.up_proj"), (2, "self_attn.q_proj"), (10, "mlp.up_proj")]
    assert [row.case for row in csr] == [
        {"layer": layer, "tensor": tensor} | shape for layer, tensor in names
    ]
    assert [row.status for row in csr + ptcsr] == ["ok"] * 4 + ["failed", "ok"]
    assert "ptcsr/2/self_attn.q_proj" in ptcsr[1].reason


def test_wrong_calls(tmp_path):
    for folder, name in (("one", "0/a"), ("other", "0/b")):
        write_packed_file(tmp_path / folder / name, random_packed(16, 16, 0))
    for arguments, message in [
        ({"tensors": tmp_path / "none"}, "there is no folder"),
        ({"tensors": tmp_path}, "has no layer files"),
        ({"tensors": tmp_path / "one", "ptcsr": tmp_path / "other"}, "only one has 0/a"),
        ({"ptcsr": tmp_path / "one"}, "goes with --tensors"),
        ({"tensors": tmp_path / "one", "outliers": 0.1}, "leave them out"),
        ({"outliers": 2}, "a share from 0 to 1"),
        ({"shapes": "40000x16"}, "at most 32768"),
    ]:
        with pytest.raises(UsageError, match=message):
            bench_matvec(**arguments)
