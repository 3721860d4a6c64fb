import json

import pytest
import torch

from qplug.bench.layers import make_block_sparse
from qplug.cli import main
from qplug.cli.bench_bsr import FULL, GPU_SLICE
from qplug.variants.resolve import resolve_variant
from qplug_kernels.bsr.weight import BsrWeight


def test_the_full_sweep_has_528_cases_and_holds_the_slice():
    full, part = ({tuple(cell.case.items()) for cell in sweep.grid().cells} for sweep in (FULL, GPU_SLICE))
    assert len(full) == 528
    assert part < full


@pytest.mark.parametrize(("size", "sparsity", "blocks"), [(320, 0.8, 20), (300, 0.99, 1), (64, 0.0, 4)])
def test_layers_have_the_sparsity_of_their_case_and_repeat(size, sparsity, blocks):
    case = {"size": size, "block": 32, "sparsity": sparsity}
    first, second = (
        make_block_sparse(
            case, resolve_variant(variant), torch.device("cpu"), torch.float32, 0
        ).baseline.weight
        for variant in ("bsr", "bsr:kernel=torch")
    )
    assert torch.equal(first, second)
    assert len(BsrWeight.from_dense(first, 32).values) == blocks


@pytest.mark.parametrize(
    "flag", ["--sparsity=80", "--sparsity=nan", "--sparsity=", "--blocks=48", "--sizes=0"]
)
def test_a_wrong_axis_is_refused(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "bsr", flag])
    assert flag.partition("=")[0] in capsys.readouterr().err


def test_a_sweep_checks_each_case_and_skips_one_that_cannot_fit(tmp_path, capsys):
    axes = ["--sizes=128", "--blocks=32", "--sparsity=0.1,0.9", f"--batch=2,{2**40}", "--seq-len=16"]
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "bsr", *axes, "--backends=bsr", "--device=cpu", "--repeats=2", f"--out={tmp_path}"])
    assert "Break-even" in capsys.readouterr().out
    results = [
        row
        for row in json.loads((tmp_path / "report.json").read_text())["results"]
        if row["variant"] == "bsr"
    ]
    assert [(row["status"], row.get("implementation")) for row in results] == [
        ("ok", "dense"),
        ("skipped", None),
        ("ok", "reference"),
        ("skipped", None),
    ]
    assert all(row["metrics"]["rel_error"]["value"] < 1e-6 for row in results[::2])
