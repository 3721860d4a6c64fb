"""The CUDA kernels against the reference. Without a bias they must agree bit for bit."""

import dataclasses
import threading

import pytest
import torch
from random_int8 import random_weights
from torch.nn import functional

from qplug_kernels.int8.cuda import LinearRunner, Norm, matvec
from qplug_kernels.int8.cuda.cost_model import candidate_tiles, choose_tile
from qplug_kernels.int8.cuda.tiles import SM80_TILES, SM90_TILES
from qplug_kernels.int8.dispatch import linear_runner
from qplug_kernels.runtime import device_info

pytestmark = pytest.mark.gpu

kernels = pytest.mark.parametrize("kernel", [pytest.param("sm90", marks=pytest.mark.hopper), "sm80"])
sparsities = pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
EVERY_TILE = [
    *(pytest.param("sm90", tile, marks=pytest.mark.hopper, id=repr(tile)) for tile in SM90_TILES),
    *(pytest.param("sm80", tile, id=repr(tile)) for tile in SM80_TILES),
]


def reference(weights, x):
    return linear_runner(weights, "reference")(x)


def activations(*shape, dtype=torch.float16):
    return torch.randn(*shape, device="cuda").to(dtype)


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


@sparsities
@pytest.mark.parametrize(("kernel", "tile"), EVERY_TILE)
def test_every_tile_over_several_ragged_waves(kernel, tile, sparse):
    weights = random_weights(4104, 568, sparse)
    x = activations(3001, 568)
    assert torch.equal(LinearRunner(weights, kernel, tile=tile)(x), reference(weights, x))


@kernels
@sparsities
@pytest.mark.parametrize(
    ("rows", "features", "outputs"),
    [
        (1, 1, 1),
        (1, 4096, 1000),
        (3, 100, 7),
        (16, 11008, 264),
        (17, 65, 129),
        (129, 1280, 320),
        (2, 40000, 64),
    ],
)
def test_ragged_shapes(kernel, sparse, rows, features, outputs):
    weights = random_weights(outputs, features, sparse, smooth=True)
    x = activations(rows, features)
    assert torch.equal(LinearRunner(weights, kernel)(x), reference(weights, x))


@kernels
@pytest.mark.parametrize("rows", [5, 700])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_dtypes_and_bias(kernel, rows, dtype):
    weights = random_weights(200, 1032, sparse=False)
    x = activations(2, rows, 1032, dtype=dtype)
    assert torch.equal(LinearRunner(weights, kernel)(x), reference(weights, x))
    for bias_dtype in {dtype, torch.float32}:
        biased = dataclasses.replace(weights, bias=activations(200, dtype=bias_dtype))
        # The kernel rounds scale and bias once in FP32, and the reference twice.
        one_step = torch.finfo(dtype).eps
        torch.testing.assert_close(
            LinearRunner(biased, kernel)(x), reference(biased, x), rtol=one_step, atol=1e-6
        )


@kernels
@pytest.mark.parametrize("rows", [8, 2000])
def test_extreme_rows_stay_in_their_row(kernel, rows):
    weights = random_weights(64, 2048, sparse=False)
    weights.scale.mul_(0.1)
    x = activations(rows, 2048)
    x[0] = 0
    x[1] = x[1].sign() * 60000
    x[2] *= 1e-6
    x[3, 77], x[4, 2047] = torch.nan, torch.inf
    actual = LinearRunner(weights, kernel)(x)
    good = [row for row in range(rows) if row not in (3, 4)]
    assert not actual[3:5].isfinite().any()
    assert actual[good].isfinite().all()
    assert torch.equal(actual[good], reference(weights, x)[good])


@kernels
@sparsities
def test_more_than_2_to_the_31_outputs(kernel, sparse):
    weights = random_weights(32768, 128, sparse)
    x = activations(65600, 128)
    actual = LinearRunner(weights, kernel)(x)
    assert actual.numel() > 2**31
    for rows in (slice(0, 100), slice(32700, 32800), slice(65500, None)):
        assert torch.equal(actual[rows], reference(weights, x[rows]))


@kernels
@pytest.mark.parametrize("rows", [4, 3000])
def test_a_chain_on_a_side_stream_and_in_a_graph(kernel, rows):
    layers = [random_weights(2048, 2048, sparse) for sparse in (False, True, False, True)]
    runners = [LinearRunner(weights, kernel) for weights in layers]

    def chain(x, run):
        for index in range(len(layers)):
            x = run(index, x)
        return x

    x, late = activations(rows, 2048), activations(rows, 2048)
    expected = chain(late, lambda index, x: reference(layers[index], x))
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        chain(x, lambda index, x: runners[index](x))
        # A launch on any other stream would read the input before this copy.
        torch.cuda._sleep(20_000_000)
        x.copy_(late)
        on_stream = chain(x, lambda index, x: runners[index](x))
    stream.synchronize()
    assert torch.equal(on_stream, expected)

    x.zero_()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(x, lambda index, x: runners[index](x))
    x.copy_(late)
    for _ in range(3):
        graph.replay()
    assert torch.equal(replayed, expected)


@kernels
def test_threads_share_a_runner(kernel):
    weights = random_weights(256, 2048, sparse=True)
    runner = LinearRunner(weights, kernel)
    inputs = [activations(900, 2048) for _ in range(4)]
    outputs = [[] for _ in inputs]
    threads = [
        threading.Thread(target=lambda x=x, found=found: found.extend(runner(x) for _ in range(30)))
        for x, found in zip(inputs, outputs, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for x, found in zip(inputs, outputs, strict=True):
        assert torch.equal(torch.stack(found), reference(weights, x).expand(30, -1, -1))


def some_tiles(runner, x, addend=False):
    """One tile of each kind that fits."""
    problem = runner.problem(len(x), x.dtype, addend)
    tiles = candidate_tiles(problem, runner.implementation, device_info(x.device))
    return {(t.rows, t.tokens < 32, t.own_codes, getattr(t, "cluster", None)): t for t in tiles}.values()


@kernels
@sparsities
def test_layers_that_share_an_input(kernel, sparse):
    layers = [random_weights(outputs, 320, sparse) for outputs in (328, 72, 136)]
    x = activations(1000, 320)
    expected = torch.cat([reference(weights, x) for weights in layers], 1)
    for tile in some_tiles(LinearRunner(layers, kernel), x):
        assert torch.equal(torch.cat(LinearRunner(layers, kernel, tile=tile)(x), 1), expected), tile


@kernels
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_addend(kernel, dtype):
    weights = random_weights(328, 320, sparse=False)
    x, addend = activations(1000, 320, dtype=dtype), activations(1000, 328, dtype=dtype)
    assert torch.equal(LinearRunner(weights, kernel)(x, addend), reference(weights, x) + addend)


@kernels
@sparsities
def test_geglu(kernel, sparse):
    weights = random_weights(2 * 328, 320, sparse, bias=torch.float16)
    x = activations(1000, 320)
    values, gates = reference(weights, x.float()).chunk(2, -1)
    for tile in some_tiles(LinearRunner(weights, kernel, geglu=True), x):
        actual = LinearRunner(weights, kernel, geglu=True, tile=tile)(x)
        torch.testing.assert_close(actual.float(), values * functional.gelu(gates), rtol=1e-3, atol=1e-5)


@kernels
@pytest.mark.parametrize(("rows", "features"), [(3, 328), (5000, 320), (700, 5120)])
def test_layer_norm(kernel, rows, features):
    weights = random_weights(128, features, sparse=False, smooth=True)
    norm = Norm(activations(features), activations(features), 1e-5)
    x = 3 * activations(rows, features) + 50
    normalized = functional.layer_norm(x.float(), (features,), norm.weight.float(), norm.bias.float())
    # A few codes round the other way. Quantization itself costs 1e-2.
    assert relative_error(LinearRunner(weights, kernel, norm)(x), reference(weights, normalized)) < 1e-3


@kernels
@sparsities
@pytest.mark.parametrize(("widths", "glu"), [((328, 328), "silu"), ((656,), "gelu_tanh")])
def test_a_gate_over_two_layers_or_two_halves(kernel, sparse, widths, glu):
    layers = [random_weights(width, 320, sparse, bias=torch.float16) for width in widths]
    x = activations(203, 320)
    gates, values = torch.cat([reference(weights, x.float()) for weights in layers], 1).chunk(2, -1)
    expected = values * (
        functional.silu(gates) if glu == "silu" else functional.gelu(gates, approximate="tanh")
    )
    for tile in some_tiles(LinearRunner(layers, kernel, glu=glu), x):
        actual = LinearRunner(layers, kernel, glu=glu, tile=tile)(x)
        torch.testing.assert_close(actual.float(), expected, rtol=1e-3, atol=1e-5)


@kernels
@pytest.mark.parametrize("rows", [1, 300])
def test_rms_norm(kernel, rows):
    weights, x = random_weights(128, 576, sparse=False, smooth=True), 3 * activations(rows, 576) + 1
    norm = Norm(activations(576), None, 1e-5)
    normalized = functional.rms_norm(x.float(), (576,), norm.weight.float(), 1e-5)
    assert relative_error(LinearRunner(weights, kernel, norm)(x), reference(weights, normalized)) < 1e-3


@kernels
@pytest.mark.parametrize("batch", [1, 3])
def test_a_gain_for_each_sequence_comes_before_the_addend(kernel, batch):
    weights = random_weights(200, 136, sparse=False)
    x, addend, gain = activations(3, 171, 136), activations(3, 171, 200), activations(batch, 400)[:, 200:]
    expected = (reference(weights, x).double() * gain[:, None] + addend).half()
    torch.testing.assert_close(LinearRunner(weights, kernel)(x, addend, gain), expected, rtol=2**-10, atol=0)


@pytest.mark.parametrize(("rows", "features"), [(1, 14344), (2, 584), (3, 4096), (8, 72)])
@pytest.mark.parametrize(("widths", "glu"), [((328, 72, 136), None), ((672,), "silu"), ((5000,), None)])
def test_the_matvec_gives_what_a_gemm_gives(rows, features, widths, glu):
    layers = [
        random_weights(width, features, False, bias=torch.float16, rotate=rows % 2 == 1) for width in widths
    ]
    norm = Norm(1 + 0.2 * activations(features), None, 1e-6) if features < 5000 else None
    ours, x = LinearRunner(layers, "sm80", norm, glu=glu), activations(rows, features)
    problem, device = ours.problem(rows, x.dtype), device_info(x.device)
    assert matvec.fitting(problem, device)
    theirs = LinearRunner(layers, "sm80", norm, tile=choose_tile(problem, "sm80", device), glu=glu)
    addend = activations(rows, *widths) if widths == (5000,) else None
    outputs = [runner(x, addend) for runner in (ours, theirs)]
    # A norm's sum is added in another order, which can move a code by one.
    assert relative_error(*(torch.cat(each, 1) if len(widths) > 1 else each for each in outputs)) < 2e-3
