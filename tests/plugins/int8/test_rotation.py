import pytest
import torch
from tiny_models import relative_error
from torch import nn

import qplug
from qplug_kernels.int8.rotation import rotate, unrotate

pytestmark = pytest.mark.filterwarnings("ignore:.*no smaller")


def quantized(layer, variant, calibration=None):
    model = nn.Sequential(layer)
    qplug.quantize(model, f"{variant}:protect=false:kernel=reference", calibration)
    return model[0]


@pytest.mark.parametrize("features", [1, 64, 100, 192])
def test_it_keeps_products_and_can_be_undone(features):
    a, b = torch.randn(2, 5, features)
    torch.testing.assert_close(rotate(a) @ rotate(b).T, a @ b.T, rtol=0, atol=1e-4)
    torch.testing.assert_close(unrotate(rotate(a), features), a)


def test_it_flattens_an_outlier_and_makes_none_of_a_constant():
    assert torch.equal(rotate(torch.eye(64)).abs(), torch.full((64, 64), 1 / 8))
    assert torch.equal(rotate(torch.ones(64)).abs(), torch.ones(64))


def test_the_matrix_is_the_one_that_checkpoints_were_saved_for():
    def sign(i, j):
        return (-1) ** ((i & j).bit_count() + (i & i >> 1 & 0b010101).bit_count())

    assert (8 * rotate(torch.eye(64))).tolist() == [[sign(i, j) for j in range(64)] for i in range(64)]


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(100, 32), (50, 100)), (nn.Conv2d(70, 8, 3, padding=1), (2, 70, 6, 6))]
)
@torch.no_grad()
def test_it_rescues_a_layer_from_outliers_without_calibration(layer, shape):
    layer.reset_parameters()
    layer.weight[:, 3] /= 30
    input = torch.randn(shape)
    input[:, 3] *= 30
    plain, rotated = (quantized(layer, f"dense:rotate={choice}") for choice in ("false", "true"))
    assert relative_error(rotated(input), layer(input)) < 0.4 * relative_error(plain(input), layer(input))
    assert relative_error(rotated.weight, layer.weight) < 0.01


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(72, 32), (600, 72)), (nn.Conv2d(8, 8, 2), (9, 8, 9, 9))]
)
@torch.no_grad()
def test_sparsegpt_works_in_the_rotated_space(layer, shape):
    layer.reset_parameters()
    mixing = torch.randn(shape[1], 4) @ torch.randn(4, shape[1]) + 0.2 * torch.eye(shape[1])
    calibration, input = ((torch.randn(shape).movedim(1, -1) @ mixing).movedim(-1, 1) for _ in range(2))
    errors = [
        relative_error(
            quantized(layer, f"sparse:rotate=true:prune={prune}", [calibration])(input), layer(input)
        )
        for prune in ("sparsegpt", "magnitude")
    ]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("rotate", ["auto", "true"])
@torch.no_grad()
def test_a_layer_that_is_sparse_already_stays_exactly_so(rotate):
    layer = nn.Linear(128, 16)
    layer.weight.view(-1, 4)[:, 1:3] = 0
    weight = quantized(layer, f"sparse:rotate={rotate}").dequantize()
    assert not weight[layer.weight == 0].any()
    assert relative_error(weight, layer.weight) < 0.01


@pytest.mark.parametrize(
    ("layer", "variant", "calibrated", "expected"),
    [
        (nn.Linear(48, 8), "dense", True, True),
        (nn.Linear(64, 8), "sparse", False, False),
        (nn.Conv2d(64, 8, 1), "dense", False, True),
        (nn.Conv2d(64, 8, 1), "dense", True, False),
        (nn.Conv2d(48, 8, 1), "dense", False, False),
    ],
)
def test_where_auto_rotates(layer, variant, calibrated, expected):
    batch = torch.randn(300, *layer.weight.shape[1:])
    assert quantized(layer, variant, [batch] if calibrated else None).int8_weights().rotated == expected
