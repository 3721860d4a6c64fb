import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qplug
from qplug_int8 import layer_hooks
from qplug_int8.options import DenseOptions, SparseOptions, plan
from qplug_int8.pruning import largest_pairs

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def relative_error(output, expected):
    return ((output - expected).float().norm() / expected.float().norm()).item()


def quantized(layer, variant, calibration=None):
    model = nn.Sequential(copy.deepcopy(layer))
    qplug.quantize(model, f"{variant}:protect=false", calibration)
    return model


def with_outliers(*shape):
    input = torch.randn(shape)
    input[:, 3] *= 200
    return input


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.out = nn.Linear(32, 32), nn.Linear(32, 8), nn.Linear(32, 4)

    def forward(self, input):
        return self.out(self.query(input).relu()), self.key(input)


@pytest.mark.parametrize(
    ("options", "calibrated", "random", "settled", "statistics", "note"),
    [
        (DenseOptions(), False, False, DenseOptions(smooth=False), (), None),
        (DenseOptions(), True, True, DenseOptions(smooth=True), ("amax",), None),
        (DenseOptions(smooth=False), True, False, DenseOptions(smooth=False), (), None),
        (
            SparseOptions(),
            True,
            False,
            SparseOptions(smooth=True, prune="sparsegpt"),
            ("amax", "hessian"),
            None,
        ),
        (SparseOptions(), True, True, SparseOptions(smooth=True, prune="magnitude"), ("amax",), "random"),
        (SparseOptions(), False, False, SparseOptions(smooth=False, prune="magnitude"), (), "no calibration"),
        (SparseOptions(smooth=False, prune="sparsegpt"), True, True, None, ("hessian",), None),
        (SparseOptions(smooth=False, prune="magnitude"), True, False, None, (), None),
    ],
)
def test_automatic_options_are_settled(options, calibrated, random, settled, statistics, note):
    planned = plan(options, qplug.Context(CPU, torch.float32, calibrated, random))
    assert (planned.options, planned.statistics) == (settled or options, statistics)
    assert [note in text for text in planned.notes] == ([True] if note else [])


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        ("dense:kernel=sm90", "kernel=sm90 needs a Hopper GPU"),
        ("sparse:kernel=sm80", "kernel=sm80 needs an NVIDIA GPU"),
        ("dense:smooth=true", "smooth=true needs calibration data"),
        ("sparse:prune=sparsegpt", "prune=sparsegpt needs calibration data"),
    ],
)
def test_what_cannot_be_had_is_never_replaced_by_something_else(variant, reason):
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.warns(UserWarning, match=reason):
        assert not qplug.quantize(model, variant).quantized
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.Conv2d(8, 8, 3, groups=2), "grouped"),
        (nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), "padding"),
        (nn.Linear(65537, 1), "overflow"),
    ],
)
def test_unsupported_layers_are_skipped_with_the_reason(layer, reason):
    assert reason in layer_hooks.qplug_quantize_layer(layer, "0", DenseOptions(), None).reason


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.integers(1, 3), max_size=4),
    *(st.integers(16, 150), st.integers(7, 40), st.integers(1, 3), st.integers(0, 3)),
    st.sampled_from(["dense", "dense:kernel=reference", "sparse"]),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
)
def test_linear_takes_any_shape_and_stride(leading, features, outputs, step, offset, variant, dtype):
    model = quantized(nn.Linear(features, outputs).to(dtype), variant)
    input = torch.randn(*leading, offset + step * features).to(dtype)[..., offset::step]
    output = model(input)
    assert torch.equal(output, model(input.clone()))
    assert (output.shape, output.dtype) == ((*leading, outputs), dtype)
    assert relative_error(output, input.float() @ model[0].dequantize().T + model[0].bias) < 0.03


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("variant", ["dense", "sparse"])
@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_size": 1, "bias": False},
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (2, 4), "padding": "same"},
        {"kernel_size": (3, 1), "dilation": (2, 1), "stride": (1, 3), "padding": (0, 2)},
    ],
)
def test_a_convolution_agrees_with_its_float_layer(variant, geometry):
    layer, input = nn.Conv2d(12, 7, **geometry), torch.randn(2, 12, 9, 11)
    layer.weight *= largest_pairs(layer.weight.movedim(1, -1)).movedim(-1, 1)
    model = quantized(layer, variant)
    assert relative_error(model(input), layer(input)) < 0.02
    assert relative_error(model[0].weight, layer.weight) < 0.01


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(64, 32), (50, 64)), (nn.Conv2d(16, 8, 3), (4, 16, 8, 8))]
)
def test_smoothing_rescues_a_layer_with_an_outlier_channel(layer, shape):
    layer.reset_parameters()
    layer.weight[:, 3] /= 200
    input = with_outliers(*shape)
    plain = quantized(layer, "dense:rotate=false")
    smoothed = quantized(layer, "dense:rotate=false", [with_outliers(*shape)])
    assert relative_error(plain(input), layer(input)) > 0.3
    assert relative_error(smoothed(input), layer(input)) < 0.2 * relative_error(plain(input), layer(input))


def test_a_calibrated_convolution_has_no_offset_on_average():
    layer, means = nn.Conv2d(32, 16, 3), 5 * torch.randn(32, 1, 1)
    *calibration, input = (means + torch.randn(images, 32, 16, 16) for images in (6, 2, 8))
    model, bias = quantized(layer, "dense:kernel=reference", calibration), layer.bias[:, None, None]
    error = model(input) - layer(input)
    uncorrected = error - model[0].bias[:, None, None] + bias
    assert error.mean((0, 2, 3)).norm() < 0.2 * uncorrected.mean((0, 2, 3)).norm()


@pytest.mark.parametrize("variant", ["dense", "sparse"])
def test_layers_that_read_one_tensor_share_their_smoothing(variant):
    model = Attention()
    qplug.quantize(model, variant, [with_outliers(40, 32)])
    assert torch.equal(model.query.input_scale, model.key.input_scale)
    assert not torch.equal(model.query.input_scale, model.out.input_scale)


def test_a_state_dict_brings_its_smoothing_and_rotation_or_its_lack_of_them():
    layer, input = nn.Linear(32, 8), with_outliers(20, 32)
    plain, smoothed = quantized(layer, "dense:rotate=false"), quantized(layer, "dense", [input])
    for source, target in ((plain, smoothed), (smoothed, plain)):
        target = copy.deepcopy(target)
        target(input)
        target.load_state_dict(source.state_dict())
        assert torch.equal(target(input), source(input))


@pytest.mark.parametrize(("variant", "bits"), [("dense:rotate=false", 8), ("sparse", 5)])
def test_stored_bits_for_each_weight(variant, bits):
    state = quantized(nn.Linear(256, 64, bias=False), variant).state_dict()
    assert sum(tensor.nbytes for tensor in state.values()) == 256 * 64 * bits // 8 + 64 * 4


@pytest.mark.parametrize(
    ("kernel", "loaded"), [("sm90", "auto"), ("sm80", "auto"), ("reference", "reference")]
)
def test_a_checkpoint_loads_whichever_kernel_it_names(kernel, loaded):
    saved, input = quantized(nn.Linear(70, 5), f"sparse:kernel={loaded}")[0], torch.randn(3, 70)
    skeleton = nn.Linear(70, 5, device="meta")
    layer = layer_hooks.qplug_load_layer(skeleton, SparseOptions(kernel=kernel), saved.state_dict())
    assert (layer.kernel, layer.qplug_implementation) == (loaded, saved.qplug_implementation)
    assert torch.equal(layer(input), saved(input))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("positions"), "expected the tensors"),
        (lambda state: state.pop("bias"), "bias"),
        (lambda state: state.update(extra=torch.ones(1)), "expected the tensors"),
        (lambda state: state.update(values=state["values"][:, :-1]), '"values" must be'),
        (lambda state: state.update(scale=state["scale"].half()), '"scale" must be'),
        (lambda state: state.update(input_scale=torch.ones(64)), '"input_scale" must be'),
        (lambda state: state.update(bias=state["bias"].int()), '"bias" must be'),
        (lambda state: state["positions"].zero_(), '"positions" must'),
    ],
)
def test_saved_tensors_that_do_not_fit_are_refused(change, message):
    state = quantized(nn.Conv2d(6, 5, 3), "sparse")[0].state_dict()
    change(state)
    with pytest.raises(ValueError, match=message):
        layer_hooks.qplug_load_layer(nn.Conv2d(6, 5, 3, device="meta"), SparseOptions(), state)
