import sys

import pytest
import torch
from spqr_files import legacy_content, write_packed_file

import qplug
from qplug_kernels.spqr.reference import decode
from qplug_kernels.spqr.synthetic import random_packed
from qplug_spqr.layer_files import read_layer_file


@pytest.fixture
def path(tmp_path):
    return tmp_path / "mlp.up_proj"


@pytest.mark.parametrize("layout", ["csr", "ptcsr"])
def test_a_packed_file_is_read_without_its_package(path, layout):
    packed = random_packed(32, 48, 0.05, layout)
    write_packed_file(path, packed)
    read = read_layer_file(path)
    assert read.layout == layout
    assert torch.equal(decode(read), decode(packed))
    assert "spqr_quant" not in sys.modules


def test_in_a_legacy_file_an_outlier_replaces_the_dense_value(path):
    packed = random_packed(32, 48, 0.05)
    torch.save(legacy_content(packed), path)
    torch.testing.assert_close(decode(read_layer_file(path)), decode(packed), rtol=0, atol=3e-4)


def test_a_pickle_of_anything_else_is_not_run(path, tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    torch.save(Marker(), path)
    with pytest.raises(qplug.CheckpointError, match=r"asks to run \S*open, which is refused"):
        read_layer_file(path)
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("attributes", "message"), [({"bits": 4}, "only 3-bit"), ({"m": 64}, "dense_weights has 96 words")]
)
def test_packed_files_that_do_not_fit_the_format(path, attributes, message):
    write_packed_file(path, random_packed(32, 48, 0.05), **attributes)
    with pytest.raises(qplug.CheckpointError, match=message):
        read_layer_file(path)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("quant_weights", lambda codes: codes * 2, "only 3-bit"),
        ("quant_layer_scale_qq_zero", lambda _: [], "only 3-bit"),
        ("quant_layer_scale", lambda strips: strips[1:], "16 x 16 tiles"),
        ("perm", lambda order: order + 65536, "no permutation"),
        ("outliers_matrix", lambda matrix: matrix.t(), "has the shape"),
        (
            "outliers_matrix",
            lambda matrix: torch.sparse_coo_tensor([[99], [0]], [1.0], matrix.shape, check_invariants=False),
            "found index 99|damaged",
        ),
    ],
)
def test_legacy_files_that_do_not_fit_the_format(path, key, change, message):
    content = legacy_content(random_packed(32, 48, 0.05))
    torch.save(content | {key: change(content[key])}, path)
    with pytest.raises(qplug.CheckpointError, match=message):
        read_layer_file(path)


def test_files_that_are_no_layers(path):
    with pytest.raises(qplug.CheckpointError, match="No such file"):
        read_layer_file(path)
    torch.save({"weight": torch.ones(3)}, path)
    with pytest.raises(qplug.CheckpointError, match="no SpQR layer"):
        read_layer_file(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(qplug.CheckpointError, match="damaged"):
        read_layer_file(path)
