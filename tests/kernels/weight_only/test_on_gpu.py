"""The kernels against FP32 products with the decoded weight."""

import pytest
import torch
from random_packed import INT4, OTHERS, cuda_runner, random_codes, random_weight
from torch import nn

from qplug_kernels.decoder.reference import apply_gate
from qplug_kernels.weight_only.choice import SM80_TILES, SM90_TILES
from qplug_kernels.weight_only.product import Layer
from qplug_kernels.weight_only.runner import Product
from qplug_weight_only.packed import PackedWeight

pytestmark = pytest.mark.gpu

kernels = pytest.mark.parametrize("kernel", [pytest.param("sm90", marks=pytest.mark.hopper), "sm80"])
DTYPES = (torch.float16, torch.bfloat16)
EVERY_TILE = [
    pytest.param(index, tile, marks=[pytest.mark.hopper] * (tile in SM90_TILES), id=repr(tile))
    for index, tile in enumerate(SM90_TILES + SM80_TILES)
]


def activations(*shape, dtype=torch.float16):
    return torch.randn(*shape, device="cuda").to(dtype)


def product(x, weight, bias=0):
    return x.float() @ weight.dequantize().T + bias


def assert_rounds_like(actual, expected):
    """Element by element, so that one wrong edge shows: a few roundings of the value or of a typical one."""
    rounding = 2 * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(
        actual.float(), expected, rtol=rounding, atol=2 * rounding * float(expected.std(correction=0) + 0.5)
    )


@pytest.mark.parametrize(("index", "tile"), EVERY_TILE)
def test_every_tile_over_ragged_layers(index, tile):
    format, dtype = INT4[index % 3], DTYPES[index % 2]
    features = {128: 2176, 64: 2112, 32: 2088}[format.group]
    weights = [random_weight(outputs, features, format) for outputs in (2200, 131 + index % 2, 264)]
    biases = [activations(weight.out_features, dtype=dtype) for weight in weights]
    tiles = [weight.tiles() for weight in weights]
    layers = [Layer(t.out_features, t.codes, bias, t.scales) for t, bias in zip(tiles, biases, strict=True)]
    x = activations(2300 if tile.tokens > 64 else 2 * tile.tokens + 3, features, dtype=dtype)
    outputs = Product(layers, tiles[0].unpacking, "", tile=tile)(x)
    for output, weight, bias in zip(outputs, weights, biases, strict=True):
        assert_rounds_like(output, product(x, weight, bias))


@kernels
@pytest.mark.parametrize(
    ("rows", "features", "outputs"),
    [
        (1, 1, 1),
        (1, 4096, 1000),
        (2, 576, 150001),
        (3, 100, 7),
        (8, 1536, 4100),
        (1, 70016, 64),
        (17, 65, 129),
    ],
)
def test_any_shape(kernel, rows, features, outputs):
    dtype = DTYPES[rows % 2]
    weight, bias, x = (
        random_weight(outputs, features),
        activations(outputs),
        activations(rows, features, dtype=dtype),
    )
    runner = cuda_runner(weight, bias, kernel)
    assert_rounds_like(output := runner(x), product(x, weight, bias))
    assert torch.equal(runner(x), output)


@kernels
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OTHERS)
def test_every_format_with_few_and_many_rows(name, dtype, kernel):
    weight, bias = random_weight(328, 1160, OTHERS[name]), activations(328)
    runner = cuda_runner(weight, bias, kernel)
    for rows in (1, 3, 16, 200) if kernel == "sm90" else (40,):
        x = activations(rows, 1160, dtype=dtype)
        assert_rounds_like(runner(x), product(x, weight, bias))


@pytest.mark.parametrize(("dtype", "tokens"), [(torch.float16, 4), (torch.bfloat16, 1)])
@pytest.mark.parametrize("name", OTHERS)
def test_one_token_gives_each_weight_as_it_is_stored(name, dtype, tokens):
    weight = random_weight(32, 512, OTHERS[name])
    runner, expected = cuda_runner(weight, None, "sm80"), weight.dequantize().T
    columns = torch.cat([runner(rows) for rows in torch.eye(512, device="cuda", dtype=dtype).split(tokens)])
    torch.testing.assert_close(columns.float(), expected, rtol=torch.finfo(dtype).eps * 0.51, atol=1e-7)


@pytest.mark.parametrize("rows", [1, 20])
def test_the_halves_of_a_gate_keep_their_own_global_scales(rows):
    codes = random_codes(128, 256, OTHERS["NVFP4"], "cuda")
    factors = torch.tensor([1, 4], device="cuda").repeat_interleave(64)[:, None]
    codes.scales, codes.outer_scales = codes.scales * factors, codes.outer_scales * factors
    weight, x = PackedWeight.of(codes), activations(rows, 256)
    fused = cuda_runner(weight, None, "sm80").fuse(x.dtype, glu="silu")
    assert_rounds_like(fused(x), apply_gate(*product(x, weight).chunk(2, 1), "silu"))


@kernels
@pytest.mark.parametrize("rows", [1, 3, 20, 300])
@pytest.mark.parametrize(
    ("widths", "glu"), [((328, 72, 136), None), ((328, 328), "silu"), ((672,), "gelu_tanh"), ((328,), None)]
)
def test_fused_steps(kernel, rows, widths, glu):
    weights, biases = (
        [random_weight(width, 576) for width in widths],
        [activations(width) for width in widths],
    )
    first, *others = (cuda_runner(*layer, kernel) for layer in zip(weights, biases, strict=True))
    norm, x = (
        nn.RMSNorm(576, 1e-5, device="cuda", dtype=torch.float16).requires_grad_(False),
        30 * activations(rows, 576),
    )
    norm.weight += 0.2 * activations(576)
    expected = torch.cat([product(norm(x), *layer) for layer in zip(weights, biases, strict=True)], 1)
    expected = apply_gate(*expected.chunk(2, 1), glu) if glu else expected
    fused = first.fuse(x.dtype, others=others, norm=norm, glu=glu)
    if len(widths) == 3:
        assert_rounds_like(torch.cat(fused(x), 1), expected)
    else:
        addend = activations(*expected.shape)
        assert_rounds_like(fused(x, addend), expected + addend)


@kernels
@pytest.mark.parametrize("rows", [1, 16, 200])
def test_overlapping_launches_wait_for_their_input(kernel, rows):
    runners, x = (
        [cuda_runner(random_weight(2048, 2048), None, kernel) for _ in range(3)],
        activations(rows, 2048),
    )

    def chain(wait):
        y = x
        for runner in runners * 4:
            y = runner(y)
            wait()
        return y

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(10_000_000)
    assert torch.equal(chain(lambda: None), expected)


def test_fp32_inputs_say_that_they_take_the_reference():
    weight, x = random_weight(40, 64), activations(3, 64, dtype=torch.float32)
    runner = cuda_runner(weight, None, "sm80")
    torch.testing.assert_close(runner(x), product(x, weight))
    assert runner.implementation.startswith("reference")
