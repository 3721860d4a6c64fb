import copy

import pytest
import torch
from torch import nn

import qplug
from qplug.testing import check_backend
from qplug_bsr.layer import BsrLinear
from qplug_kernels.bsr.weight import BsrWeight


def small_model():
    return nn.Sequential(nn.Linear(100, 160), nn.ReLU(), nn.Linear(160, 70, bias=False))


@pytest.mark.parametrize(
    "variant", ["bsr", "bsr:block=16:sparsity=0.5:kernel=sparse", "bsr:block=32:sparsity=keep"]
)
def test_conformance(variant):
    check_backend(variant)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["bsr", "bsr:block=16:kernel=sparse", "bsr:block=32:kernel=sm80"])
def test_conformance_on_the_gpu(variant):
    check_backend(variant, device="cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_keep_packs_zero_blocks_and_changes_nothing(dtype):
    model = small_model().to(dtype)
    with torch.no_grad():
        model[0].weight[32:64] = 0
        model[0].weight[:31, :32] = 0
        model[2].weight.zero_()
    original = copy.deepcopy(model)
    qplug.quantize(model, "bsr:block=32:sparsity=keep")
    assert model[0].crow_indices.tolist() == [0, 4, 4, 8, 12, 16]
    assert model[2].values.shape == (0, 32, 32)
    for index in (0, 2):
        assert torch.equal(model[index].dequantize(), original[index].weight.float())
    assert torch.equal(model(torch.randn(3, 100, dtype=dtype)), torch.zeros(3, 70, dtype=dtype))


def test_values_follow_a_cast_and_then_save_and_load(tmp_path):
    model, input = small_model(), torch.randn(5, 100).half()
    qplug.quantize(model, "bsr:block=16")
    model.half()
    assert (model[0].values.dtype, model[0].col_indices.dtype) == (torch.float16, torch.int32)
    qplug.save(model, tmp_path / "saved")
    assert torch.equal(qplug.load(tmp_path / "saved", model=small_model().half())(input), model(input))


def test_calibration_decides_the_ranking_unless_magnitude_is_asked_for():
    layer = nn.Linear(32, 16)
    with torch.no_grad():
        layer.weight[:, :16] /= 10
    batches = [torch.randn(64, 32) * torch.tensor([100, 1]).repeat_interleave(16)]

    def kept(options, calibration):
        model = nn.Sequential(copy.deepcopy(layer))
        summary = qplug.quantize(model, f"bsr:block=16:sparsity=0.5{options}", calibration)
        return model[0].col_indices.tolist(), summary.notes

    assert kept("", batches) == ([0], ())
    assert kept(":prune=magnitude", batches) == ([1], ())
    assert kept("", None) == ([1], ("pruned by magnitude, since there is no calibration data",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("sparsity=80", "0.8 for 80%"),
        ("sparsity=-0.1", "from 0 to 1"),
        ("sparsity=lots", "a number or keep"),
        ("block=48", "16, 32, 64, 128"),
        ("sparsity=keep:prune=output", "prunes nothing"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(qplug.UsageError, match=message):
        qplug.quantize(small_model(), f"bsr:{options}")


@pytest.mark.filterwarnings("ignore:no layer was quantized")
@pytest.mark.parametrize(
    ("options", "reason"),
    [("kernel=sm90", "Hopper"), ("kernel=sm80", "8.0 or more"), ("prune=output", "calibration data")],
)
def test_what_cannot_be_done_is_skipped_with_a_reason(options, reason):
    assert reason in qplug.quantize(small_model(), f"bsr:{options}").skipped["0"]


def test_a_saved_model_loads_bit_for_bit_and_damaged_indices_do_not(tmp_path):
    model, input = small_model(), torch.randn(5, 100)
    qplug.quantize(model, "bsr:block=16")
    qplug.save(model, tmp_path / "saved")
    assert torch.equal(qplug.load(tmp_path / "saved", model=small_model())(input), model(input))

    model[2].col_indices[0] = 10
    qplug.save(model, tmp_path / "damaged")
    with pytest.raises(qplug.CheckpointError, match="col_indices must lie between 0 and 9"):
        qplug.load(tmp_path / "damaged", model=small_model())


def test_a_state_dict_may_have_another_number_of_blocks():
    source, target, input = small_model(), small_model(), torch.randn(5, 100)
    qplug.quantize(source, "bsr:block=16:sparsity=0.5")
    qplug.quantize(target, "bsr:block=16:sparsity=0.9")
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(input), source(input))
    with pytest.raises(RuntimeError, match="col_indices"):
        target.load_state_dict(source.state_dict() | {"0.col_indices": source[0].col_indices + 100})
    assert torch.equal(target(input), source(input))


@pytest.mark.filterwarnings("ignore:Sparse BSR tensor support")
def test_a_layer_from_and_to_a_torch_bsr_tensor():
    linear, input = nn.Linear(64, 96), torch.randn(5, 64)
    layer = BsrLinear(linear, BsrWeight.from_torch(linear.weight.detach().to_sparse_bsr(32)))
    torch.testing.assert_close(layer(input), linear(input))
    assert torch.equal(layer.packed.to_torch().to_dense(), linear.weight)
